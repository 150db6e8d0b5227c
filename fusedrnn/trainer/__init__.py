"""The `fusedrnn` command: a thin trainer that uses the package through its public names alone."""
