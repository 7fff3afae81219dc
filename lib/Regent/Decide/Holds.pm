package Regent::Decide::Holds;

use v5.26;
use warnings;
use experimental 'signatures';

# What keeps Regent from doing all that it otherwise would: a pause, a cooldown, drains, and an unfinished roll.

use Exporter 'import';

our @EXPORT_OK = 'holds';

# Gives { kind, server, by, reason, since, until, lift } for each, where `lift` is the command that ends it.
sub holds ($snapshot) {
    my ($memory, $time) = @$snapshot{qw(memory time)};
    my @drained = grep { $_->{drained} } $snapshot->{servers}->@*;
    return grep { !$_->{until} || $_->{until} > $time } (
        $memory->{paused} ? _hold(pause => $memory->{paused}, 'regent resume') : (),
        _cooldown($memory->{last_failover}, $snapshot->{settings}{failover_cooldown}),
        map({ +{ _hold(drain => $_->{drained}, "regent undrain $_->{id}")->%*, server => $_->{id} } } @drained),
        $memory->{roll} ? _roll($memory->{roll}, scalar $snapshot->{servers}->@*) : (),
    );
}

sub _hold ($kind, $facts, $lift) {
    return { $facts->%{qw(by reason since until)}, kind => $kind, lift => $lift, server => undef };
}

sub _cooldown ($since, $seconds) {
    return if !$since || !$seconds;
    my %facts = (
        by     => 'Regent',
        reason => 'a failover, whose cause may strike again',
        since  => $since,
        until  => $since + $seconds
    );
    return _hold(cooldown => \%facts, 'regent resume');
}

sub _roll ($roll, $servers) {
    my $hold = _hold(
        roll => { %$roll, reason => $roll->{done}->@* . " of $servers servers are done" },
        'regent roll --cancel'
    );
    return { %$hold, goes_on => $roll->{has_command} ? 'regent roll --run COMMAND' : 'regent roll' };
}

1;
