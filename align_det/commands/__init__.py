"""One public function per command, which returns a result or raises. Keywords are named after the CLI flags."""
