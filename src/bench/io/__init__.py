"""Files: AnnData and other formats on disk, URLs, and the data folder."""
