"""The HTTP routes: the clients' and the admin's."""
