"""Who may enter, and what each caller may do. Every way in asks here."""
