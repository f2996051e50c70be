"""The HTTP machinery: the route table, the OpenAPI document and the built-in server."""
