"""builder.yaml: its keys (`schema`), what they mean together (`project`), and how the file is read (`reader`)."""
