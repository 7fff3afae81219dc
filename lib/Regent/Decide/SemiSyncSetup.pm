package Regent::Decide::SemiSyncSetup;

use v5.26;
use warnings;
use experimental 'signatures';

# What is left to do for `semisync=N`.

use Exporter 'import';
use List::Util 'first';
use Regent::Decide::Ackers   qw(is_acking may_be_fenced_by_hand ready_ackers);
use Regent::Decide::SemiSync qw(is_stalled never_falls_back);
use Regent::Decide::Topology qw(followers is_receiving is_up);

our @EXPORT_OK = qw(strict_semisync is_as_wanted setup_due why_unattainable);

# The longest timeout that every server takes: 49 days, in milliseconds.
use constant LONGEST_TIMEOUT => 4_294_967_295;

sub strict_semisync ($acks) {
    return {
        acks       => $acks,
        timeout    => LONGEST_TIMEOUT,
        wait_point => 'AFTER_SYNC',
        map { $_ => 1 } qw(enabled active waits_alone)
    };
}

sub is_as_wanted ($semisync, $acks) {
    return never_falls_back($semisync) && $semisync->{wait_point} eq 'AFTER_SYNC' && $semisync->{acks} == $acks;
}

# Gives { row, text, and remedy or the `missing` privilege } if no setting could give the count.
sub why_unattainable ($snapshot, $primary) {
    my $acks = $snapshot->{settings}{semisync};
    return { row => $primary, text => 'MariaDB can wait for only one acknowledgement', remedy => 'Set semisync=1.' }
        if $acks > 1 && $primary->{flavor} eq 'mariadb';
    for my $row (_lacking_plugins($snapshot)) {
        my $missing = (first { $_->{on} eq 'mysql.plugin' } ($row->{missing_privileges} // [])->@*) // next;
        return { row => $row, text => q{Regent's account may not load the plugins}, missing => $missing };
    }
    return;
}

# Gives { plugins, ackers, requires }: the rows that lack a plugin, the replicas that are to be made ackers, and whether
# the primary can be told to wait now. Gives nothing if nothing can be done.
sub setup_due ($snapshot, $primary) {
    my $acks = $snapshot->{settings}{semisync};
    return if !$acks || $primary->{read_only} || why_unattainable($snapshot, $primary);
    return if is_stalled($primary) && may_be_fenced_by_hand($snapshot, $primary);
    my %due = (
        plugins  => [grep { $_->{locked} } _lacking_plugins($snapshot)],
        ackers   => [grep { !is_acking($_) } _wanted_ackers($snapshot, $primary, $acks)],
        requires => !is_as_wanted($primary->{semisync}, $acks) && ready_ackers($snapshot, $primary) >= $acks,
    );
    return $due{requires} || $due{plugins}->@* || $due{ackers}->@* ? \%due : undef;
}

sub _lacking_plugins ($snapshot) {
    my @rows = grep { is_up($_) && !$_->{drained} && $_->{flavor} eq 'mysql' } $snapshot->{servers}->@*;
    return grep { !$_->{semisync}{available} || !$_->{semisync}{can_acknowledge} } @rows;
}

# An acker that is often away, or that cannot be drained of its relay log, would spoil what semi-sync proves.
sub _wanted_ackers ($snapshot, $primary, $acks) {
    my @replicas = grep { $_->{locked}       && !$_->{drained} } followers($snapshot, $primary->{id});
    my @steady   = grep { !$_->{ignore_fail} && !$_->{channel}{delay} } @replicas;
    return grep { is_receiving($_) && $_->{channel}{applier} eq 'running' } @steady >= $acks ? @steady : @replicas;
}

1;
