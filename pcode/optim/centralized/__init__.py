"""The baselines that need no graph. In the parameter server, ranks are workers and servers."""
