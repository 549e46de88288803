"""Writing vector code as LLVM IR, compiling it, and running it on threads."""
