"""The model server. A front process speaks HTTP and text, and the ranks run requests of token ids in batches."""
