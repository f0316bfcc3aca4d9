"""The report: one HTML page that needs no script, font or network."""
