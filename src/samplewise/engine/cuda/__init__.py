"""What only a GPU needs: CUDA graphs, reading results one update late, and dividing the memory."""
