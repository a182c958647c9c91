"""The tuned inner loops, each beside the plain torch form that it must equal. dispatch.py chooses between them."""
