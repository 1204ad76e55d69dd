"""Every sentence that a report, an answer or a study says."""
