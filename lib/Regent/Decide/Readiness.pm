package Regent::Decide::Readiness;

use v5.26;
use warnings;
use experimental 'signatures';

# What would go wrong in a failover that no rule refuses, or is wrong already. `status` is red for each of these,
# `check` lists them, and the monitor alerts.

use Exporter 'import';
use Regent::Decide::Fitness       qw(essential_privileges_missing why_not_follow);
use Regent::Decide::SemiSync      qw(never_falls_back waits_for_own_acks);
use Regent::Decide::SemiSyncSetup qw(is_as_wanted why_unattainable);
use Regent::Decide::Topology      qw(followers is_up row_of);

our @EXPORT_OK = qw(hazards hazard_text semisync_hazard grant_remedy guarantees);

use constant FEED_REMEDY => 'Let mysqld connect to ports 63132 to 63164 of its own host, and check ssh_host.';

# Gives { code, server, text, remedy } for each. $plans comes from Regent::Decide::Status::rehearse.
sub hazards ($snapshot, $primary, $plans) {
    my $winner   = row_of($snapshot, $plans->{crash}{winner} // '');
    my @replicas = grep { !$_->{drained} } followers($snapshot, $primary->{id});
    return (
        map({ _any_server($_, $primary) } grep { !$_->{drained} } $snapshot->{servers}->@*),
        map({ +{ %$_, has_own_alert => 1 } } semisync_hazard($snapshot, $primary)),
        map({ _replica($_) } @replicas),
        $winner
        ? (_winner($winner, $primary, $plans), map { _follower($_, $winner, $plans) } grep { $_ != $winner } @replicas)
        : (),
    );
}

# Semi-sync is less than it was, or than the config asks for.
sub semisync_hazard ($snapshot, $primary) {
    my ($acks, $semisync, $owed) = ($snapshot->{settings}{semisync}, $primary->{semisync}, $snapshot->{memory}{owed});
    if (my $why = $acks && why_unattainable($snapshot, $primary)) {
        my $remedy = $why->{remedy} // grant_remedy($why->{missing});
        return _hazard(semisync_impossible => $why->{row}, "semisync=$acks is not set up: $why->{text}", $remedy);
    }
    my $waits_for = $semisync->{enabled} ? $semisync->{acks} : 0;
    return _hazard(
        semisync_lowered => $primary,
        "for lack of replicas, semi-sync waits for $waits_for instead of $owed->{acks}, so the loss of its host could lose writes",
        'A monitor raises the count when the replicas are back.'
    ) if $owed && $waits_for < $owed->{acks} && ($acks || $snapshot->{memory}{strict});
    return _hazard(
        semisync_pending => $primary,
        "semisync=$acks is not in force, so the loss of its host could lose writes",
        "A monitor sets it up once $acks of the replicas are receiving, unless it is paused."
    ) if $acks && !is_as_wanted($semisync, $acks);
    return _hazard(
        semisync_lost => $primary,
        'strict semi-sync was in force, and is not now, so the loss of its host could lose writes',
        q{Turn it on again, or set semisync=1. If that is meant, run 'regent resume --without-semisync'.}
    ) if $snapshot->{memory}{strict} && !never_falls_back($semisync);
    return;
}

sub hazard_text ($hazard) { return "$hazard->{server}: $hazard->{text}. " . $hazard->{remedy} =~ s/\.\z//r }

sub grant_remedy ($missing) {
    return "Run there, with sql_log_bin=0: GRANT $missing->{privilege} ON $missing->{on} TO $missing->{account}";
}

# What protects the data now, each with what it means.
sub guarantees ($snapshot, $primary, $plans) {
    my $semisync = $plans->{host_loss}{semisync};
    my %holds    = (
        rescue   => $plans->{reads_tail}             && q{the primary's binlog is read after a crash},
        semisync => $semisync->{proves_nothing_lost} && 'semi-sync keeps every acknowledged write if its host is lost',
        fence    => $semisync->{fences}              && 'semi-sync keeps it from acknowledging writes if it is cut off',
        guard    => $snapshot->{memory}{guard}       && 'it closes itself if it is cut off',
    );
    return { %holds{ grep { $holds{$_} } keys %holds } };
}

sub _hazard ($code, $row, $text, $remedy) {
    return { code => $code, server => $row->{id}, text => $text, remedy => $remedy };
}

sub _any_server ($row, $primary) {
    my ($moved_to, $has_vip) = ($row->{rehearsed} // {})->@{qw(moved_to has_vip)};
    my @found;
    push @found,
        _hazard(
        name_moved => $row,
        "its name now resolves to $moved_to, which the monitor does not use",
        'If that is this server, send the monitor SIGHUP; if not, correct the name or set ip.'
        ) if $moved_to;
    push @found,
        _hazard(
        unusable => $row,
        "it turns Regent away, so a failover would leave it behind: $row->{error}",
        'Check user, password and the grants in docs/servers.md.'
        ) if $row->{state} eq 'error' && !$row->{ignore_fail};
    return @found if !is_up($row);

    push @found,
        map { _hazard(no_privilege => $row, "Regent's account lacks $_->{privilege}", grant_remedy($_)) }
        essential_privileges_missing($row);
    push @found,
        _hazard(vip_absent => $row, 'the primary does not have the vip', 'A monitor adds it, unless it is paused.')
        if $row == $primary && defined $has_vip && !$has_vip;
    push @found,
        _hazard(vip_on_replica => $row, 'it has the vip, but is not the primary', 'Remove the address from this host.')
        if $row != $primary && $has_vip;
    return @found;
}

sub _replica ($row) {
    my $error = $row->{channel}{applier} eq 'stopped' && $row->{channel}{applier_error};
    my @found;
    push @found,
        _hazard(
        applier_failed => $row,
        "its applier stopped with error $error->{code}, so a failover would leave it behind",
        "Mend the cause and run 'regent rejoin $row->{id}', or set ignore_fail=1."
        ) if $error && !$row->{ignore_fail};
    push @found, _hazard(replica_writable => $row, 'it is a writable replica', 'Set read_only=1.')
        if !$row->{read_only} && !$row->{no_master};
    push @found,
        _hazard(
        replica_waits_for_acks => $row,
        'semi-sync is on for its own commits, so its applier waits for ever',
        'Turn the source side of semi-sync off on replicas; Regent turns it on at a promotion.'
        ) if waits_for_own_acks($row) && never_falls_back($row->{semisync});
    return @found;
}

sub _why_not_fed ($row, $needs_ssh) {
    return 'its host cannot be reached over SSH' if $needs_ssh && !$row->{helper};
    return ($row->{rehearsed} // {})->{feed};
}

# The election prefers a replica that has none of these, so they are there only if each has one.
sub _winner ($winner, $primary, $plans) {
    my $no_feed = _why_not_fed($winner, $plans->{reads_tail} && !$plans->{host_loss}{semisync}{proves_nothing_lost});
    my @found;
    push @found, _hazard(no_feed => $winner, "it could not be given rescued transactions: $no_feed", FEED_REMEDY)
        if $no_feed;
    push @found,
        _hazard(
        cannot_apply => $winner,
        "a failover would wait for it: $winner->{obstacle}", 'End that session, or let it finish.'
        ) if $winner->{obstacle};
    return @found;
}

sub _follower ($row, $winner, $plans) {
    my $why        = why_not_follow($row, $winner);
    my $needs_feed = !($row->{channel}{by_gtid} && $winner->{log_updates}) && !$row->{ignore_fail};
    my $no_feed    = $needs_feed                                           && _why_not_fed($row, $plans->{reads_tail});
    my @found;
    push @found,
        _hazard(
        cannot_follow => $row,
        "it could not follow $winner->{id}: $why", 'Make the two agree, or set no_master=1 there.'
        ) if $why;
    push @found, _hazard(no_feed => $row, "it could not be given what it lacks: $no_feed", FEED_REMEDY) if $no_feed;
    return @found;
}

1;
