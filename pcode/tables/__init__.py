"""The one reader of tables: for data, ratings, Gaussian processes, devices and graphs."""
