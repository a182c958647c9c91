"""Settings become a plan, and a plan live objects: for the runners, users' own loops and the shared checks."""
