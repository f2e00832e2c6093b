"""The web server: a FastAPI application and its static files."""
