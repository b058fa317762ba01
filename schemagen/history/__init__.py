"""What a run has been through, as pure values: its lineage, config and retention."""
