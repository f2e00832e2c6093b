"""The web page and the HTTP route."""
