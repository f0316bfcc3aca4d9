"""Sources that need no factory. Each file turns what one library saves into a torch.nn.Module."""
