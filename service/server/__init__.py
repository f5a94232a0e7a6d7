"""What stands behind the routes of `service.api`. Nothing here is public."""
