package Regent::Util::Excerpt;

use v5.26;
use warnings;
use experimental 'signatures';

# The start and the end of an output of any length, as lines for the log, with secrets masked.

use List::Util qw(max min);

use Class::Tiny { secrets => sub { [] } };

# Of each end.
use constant { BYTES => 8192, LINES => 50 };

# A margin is kept beyond each cut, so that a secret which lies across it is still recognised.
sub BUILD ($self, $) {
    $self->secrets([grep { length } $self->secrets->@*]);
    $self->{margin}            = max 0, map { length } $self->secrets->@*;
    @$self{qw(start end size)} = ('', '', 0);
    return;
}

sub add ($self, $piece) {
    my $kept = 2 * BYTES + $self->{margin};
    $self->{size} += length $piece;
    $self->{start} .= substr $piece, 0, $kept - length $self->{start};
    $self->{end} = substr $self->{end} . $piece, -min($kept, $self->{size});
    return;
}

sub lines ($self) {
    my $is_whole = $self->{size} <= 2 * BYTES;
    my @start    = $self->_lines_in($self->{start}, 0, $is_whole ? $self->{size} : BYTES);
    return @start if $is_whole && @start <= 2 * LINES;

    my @end = $is_whole ? @start : $self->_lines_in($self->{end}, length($self->{end}) - BYTES, BYTES);
    splice @start, LINES if @start > LINES;
    splice @end, 0, -LINES if @end > LINES;
    return @start, "[... cut: the middle of $self->{size} bytes of output is left out ...]", @end;
}

# Secrets are looked for in all of the text, and may overlap.
sub _lines_in ($self, $text, $offset, $length) {
    my $mask = '-' x length $text;
    for my $secret ($self->secrets->@*) {
        substr $mask, $-[0], length $secret, 'x' x length $secret while $text =~ /(?=\Q$secret\E)/g;
    }
    ($text, $mask) = map { substr $_, $offset, $length } $text, $mask;
    my $shown = '';
    $shown .= $1 ? 'xxx' : substr $text, $-[0], $+[0] - $-[0] while $mask =~ /(x+)|-+/g;
    return grep { /\S/ } split /\n/, $shown;
}

1;
