package MHA::NodeUtil;

use v5.26;
use warnings;
use experimental 'signatures';

# The functions of this name that MHA hooks call.

my $SPECIAL = qr/[ \\`"!#&;|*?~<>^()\[\]{}\$,]/;

sub escape_for_shell ($text, @) { return q{'} . ($text =~ s/($SPECIAL)/\\$1/gr) =~ s/'/'"'"'/gr . q{'} }

# Doubled backslashes stay doubled.
sub unescape_for_shell ($text, @) { return $text =~ /\A\\\\/ ? $text : $text =~ s/(\\\\)|\\($SPECIAL)/$1 \/\/ $2/ger }

sub system_rc ($status, @) { return ($status >> 8, $status & 0xff) }

1;
