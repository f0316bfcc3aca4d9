"""What those who start the API need to know of it. This imports nothing, so it works without the extra."""

KEY_VARIABLE = "TRITON_BUILDER_API_KEY"
REQUIREMENTS = ("fastapi>=0.115", "python-multipart>=0.0.18", "tritonclient[grpc]>=2.60", "uvicorn>=0.30")
GRACE = 30  # seconds for the requests that are under way at a stop
