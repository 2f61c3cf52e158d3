"""The mesh of ranks and its two collectives: `merge` joins attention states, and `sum` adds arrays."""
