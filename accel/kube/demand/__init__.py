"""What pending pods need from this node, and the retypes that make room for them."""
