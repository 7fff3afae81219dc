package Regent::Decide::Reseed;

use v5.26;
use warnings;
use experimental 'signatures';

# Which server a reseed would copy, and what has to be set up before it could. row->{copying} is from
# Regent::Observe::Copying.

use Exporter 'import';
use List::Util 'first';
use Regent::Decide::Readiness 'grant_remedy';
use Regent::Decide::Topology qw(errant_transactions followers is_up);

our @EXPORT_OK = qw(choose_donor reseed_obstacles rehearse_reseeds);

use constant FIRST_WITH_CLONE => 80_017;

# The primary only if no replica will do, since a copy is a load on it. $target needs id, flavor and release.
sub choose_donor ($snapshot, $target, $primary) {
    my @replicas = grep { _is_true_copy($snapshot, $_, $primary) } followers($snapshot, $primary->{id});
    return first { $_->{id} ne $target->{id} && _series($_) eq _series($target) } @replicas, $primary;
}

sub _series ($row) { return "$row->{flavor} " . int $row->{release} / 100 }

sub _is_true_copy ($snapshot, $row, $primary) {
    my $channel = $row->{channel};
    return 0 if grep { $snapshot->{memory}{$_}{ $row->{id} } } qw(rewinds doubted stranded);
    return
           "@$channel{qw(receiver applier)}" eq 'running running'
        && !$channel->{delay}
        && !$channel->{filters}
        && !$row->{other_channels}->@*
        && errant_transactions($snapshot, $row, $primary)->is_empty;
}

# Gives { text, remedy } for each.
sub reseed_obstacles ($target, $donor) {
    return _obstacle('MySQL 5.7 has no CLONE plugin', 'Restore it from a backup')
        if $target->{flavor} eq 'mysql' && $target->{release} < FIRST_WITH_CLONE;
    return _obstacle('no healthy server is of its release series', q{Give it the primary's release}) if !$donor;
    return $target->{flavor} eq 'mariadb' ? _to_backup($target, $donor) : _to_clone($target, $donor);
}

# For `check`: each server's id, and the obstacles to its reseed. The primary's would come after a failover.
sub rehearse_reseeds ($survey, $primary) {
    my @known = grep { $_->{copying} } $survey->{servers}->@*;
    return if !$primary->{copying} || grep { is_up($_) && !$_->{copying} } $survey->{servers}->@*;
    return map { $_->{id} => [reseed_obstacles($_, scalar choose_donor($survey, $_, $primary))] } @known;
}

sub _to_backup ($target, $donor) {
    return (
        _unset($target, qw(stop_command start_command)),
        map({ (_no_ssh($_), _no_programs($_)) } $donor, $target),
        $target->{copying}{has_files_outside}
        ? _obstacle("$target->{id} keeps InnoDB files outside its datadir", 'Restore it from a backup')
        : (),
    );
}

sub _to_clone ($target, $donor) {
    return _obstacle("$target->{id} must be running, to clone into it", 'Start it') if $target->{state} ne 'up';
    my @unloaded = grep { !$_->{copying}{has_plugin} } $donor, $target;
    return (
        _unset($target, 'start_command'),
        _no_ssh($target),
        map({ _obstacle(
                    "$_->{id} has not loaded the CLONE plugin",
                    'Add plugin_load_add=mysql_clone.so to its option file'
        ) } @unloaded),
        _ungranted($donor,  'BACKUP_ADMIN'),
        _ungranted($target, 'CLONE_ADMIN'),
    );
}

sub _unset ($row, @names) {
    return map {
        _obstacle("$_ is not set for $row->{id}",
            "Set it, such as $_=systemctl " . s/_command//r . ' ' . $row->{flavor})
        }
        grep { !$row->{copying}{$_} } @names;
}

sub _no_ssh ($row) {
    return $row->{copying}{has_ssh}
        ? ()
        : _obstacle("$row->{id} cannot be reached over SSH", 'Give the manager a key for that host');
}

sub _no_programs ($row) {
    my @names = $row->{copying}{missing_programs}->@* or return;
    return _obstacle("the host of $row->{id} lacks " . join(' and ', @names),
        'Install the package mariadb-backup there');
}

sub _ungranted ($row, $privilege) {
    my $missing = (first { $_->{privilege} eq $privilege } ($row->{missing_privileges} // [])->@*) // return;
    return _obstacle("Regent's account lacks $privilege on $row->{id}", grant_remedy($missing));
}

sub _obstacle ($text, $remedy) { return { text => $text, remedy => $remedy } }

1;
