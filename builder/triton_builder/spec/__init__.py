"""Defines builder.yaml: its keys (`schema`), what they mean together (`project`), and how it is read (`reader`)."""
