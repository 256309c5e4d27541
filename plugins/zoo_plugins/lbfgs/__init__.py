"""The L-BFGS optimiser shared by `lr` and `mifm`."""
