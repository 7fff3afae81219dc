package Regent::Util::Printable;

use v5.26;
use warnings;
use experimental 'signatures';

# The filter on every way out. Clients, servers and hooks write some of the text that Regent shows, and none of it may
# steer a terminal, forge a line, or reorder one.

use Encode ();
use Exporter 'import';

our @EXPORT_OK = qw(counted printable printable_lines CONTROL);

use constant CONTROL => qr/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/;

sub counted ($count, $noun) { return "$count $noun" . ($count == 1 ? '' : 's') }

# One line of valid UTF-8. Filtering twice changes nothing.
sub printable ($bytes) {
    return $bytes if $bytes !~ /[^ -~]/;

    # JSON from outside can bring characters instead of bytes.
    my $text = $bytes =~ /[^\x00-\xff]/ ? $bytes : Encode::decode('UTF-8', $bytes);
    $text =~ tr/\t\n\r/ /;
    $text =~ s/(${\ CONTROL})/sprintf '<U+%04X>', ord $1/ge;
    return Encode::encode('UTF-8', $text);
}

sub printable_lines (@lines) {
    return map { printable($_) . "\n" } @lines;
}

1;
