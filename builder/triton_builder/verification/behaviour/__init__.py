"""What a model does apart from its answers: its shapes, its memory, its noise, and whether its rows meet."""
