"""The routines that a matmul on AMX tiles has in place of the vector ones."""
