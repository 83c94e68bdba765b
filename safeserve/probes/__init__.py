"""Asking a server over HTTP whether it is ready, healthy and able to take load."""
