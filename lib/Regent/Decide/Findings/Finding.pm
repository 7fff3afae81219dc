package Regent::Decide::Findings::Finding;

use v5.26;
use warnings;
use experimental 'signatures';

# One line of `regent check`. Without a row, it is about the whole cluster.

use Exporter 'import';

our @EXPORT_OK = 'finding';

sub finding ($severity, $code, $row, $text, $remedy) {
    return { severity => $severity, code => $code, server => $row && $row->{id}, text => $text, remedy => $remedy };
}

1;
