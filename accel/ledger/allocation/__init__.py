"""Who holds which unit: ARQs, bindings and VANs, from claim to release."""
