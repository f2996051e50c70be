"""What the services' entry points share."""
