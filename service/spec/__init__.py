"""What a request means: descriptors, parameters, layouts and data types."""
