"""`lint`: finds what is wrong with any Triton repository, without starting Triton."""
