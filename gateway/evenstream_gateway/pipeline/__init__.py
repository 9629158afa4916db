"""The one pipeline from a translated request to a reply. A dialect gives it requests and a writer."""
