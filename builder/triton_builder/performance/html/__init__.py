"""Renders the report as one HTML page that needs no script, font or network."""
