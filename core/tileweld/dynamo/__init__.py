"""`torch.compile(module, backend="tileweld")`. PyTorch finds `backend.backend` by its entry point."""
