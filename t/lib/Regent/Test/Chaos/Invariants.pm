package Regent::Test::Chaos::Invariants;

use v5.26;
use warnings;
use experimental 'signatures';

# Judges the data and the verdicts of a round from plain facts:
#
#   strict        the cluster runs under strict semi-sync
#   first         the primary when the round began
#   acks          as Regent::Test::Writer gives them
#   earlier       the ids that the cluster held when the round began
#   present       { id => 1 } on the primary at the end; undef if there is none
#   promoted      the servers that Regent or the DBA made the primary, in order
#   verdicts      as each was first given
#   checksums     one for each server, if all have caught up
#
# and from what was done to the cluster that Regent cannot answer for:
#
#   unprotected   windows ({ server, from, until }) in which a person had semi-sync off. Such a write may be lost, but
#                 not under a verdict of lossless
#   discarded     { id => 1 } that the DBA's own act threw away. The same holds for these
#   stray         windows in which a server was open beside the primary, in one of the ways that the manual admits

use Exporter 'import';
use List::Util qw(any uniq);
use Regent::Test::Writer;

our @EXPORT_OK = qw(breaches_of lost_writes);

# Gives [invariant, what was seen] for each one that is broken.
sub breaches_of ($facts) {
    return map { $_->($facts) } \&_no_write_lost, \&_true_verdict, \&_one_writer, \&_same_data;
}

sub lost_writes ($facts) {
    my $present = $facts->{present} // return;
    return grep { !$present->{ $_->{id} } } _regular_acks($facts);
}

sub _no_write_lost ($facts) {
    my $present   = $facts->{present} // return;
    my $forgotten = grep { !$present->{$_} } $facts->{earlier}->@*;
    my @lost      = grep { !$facts->{discarded}{ $_->{id} } } lost_writes($facts);
    my $promised  = grep { $facts->{strict} && !_is_within($_, $facts->{unprotected}) } @lost;
    my $untold    = $facts->{verdicts}->@* ? 0 : @lost - $promised;
    return map { ['no write lost', $_] } (
        $forgotten ? "$forgotten rows of earlier rounds are gone"           : (),
        $promised  ? "$promised writes under strict semi-sync are gone"     : (),
        $untold    ? "$untold writes are gone, and no failover has said so" : (),
    );
}

sub _true_verdict ($facts) {
    my @verdicts = $facts->{verdicts}->@*;
    my @lost     = lost_writes($facts);
    return if !@lost || !@verdicts || any { $_ ne 'lossless' } @verdicts;
    return ['a true verdict', 'lossless, with ' . @lost . ' acknowledged writes gone'];
}

# Each change of writer takes a promotion of its own.
sub _one_writer ($facts) {
    my @turns     = Regent::Test::Writer::turns(_regular_acks($facts));
    my @primaries = ($facts->{first}, $facts->{promoted}->@*);
    my @left      = @turns;
    for my $primary (@primaries) {
        shift @left if @left && $left[0] eq $primary;
    }
    return if !@left;
    splice @turns, 6, @turns, '...' if @turns > 6;
    return ['one writer', "writes went to @turns; the primaries were @primaries"];
}

sub _same_data ($facts) { return uniq($facts->{checksums}->@*) > 1 ? ['the same data', 'the checksums differ'] : () }

sub _regular_acks ($facts) {
    return grep { !_is_within($_, $facts->{stray}) } $facts->{acks}->@*;
}

sub _is_within ($ack, $windows) {
    return any {
               $_->{server} eq $ack->{server}
            && $ack->{acknowledged} >= $_->{from}
            && $ack->{sent} <=
            ($_->{until} // $ack->{sent})
    } @$windows;
}

1;
