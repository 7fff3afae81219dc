package Regent::Test::Simulation::Chores;

use v5.26;
use warnings;
use experimental 'signatures';

# The plots of ordinary days; see Regent::Test::Simulation::Plots. An operator gives an order, and gives it again
# until it has been carried out. `is_done` says whether what was wanted has come about.

use List::Util qw(all any first);

use constant RETRY_SECONDS => 3;

sub plots (@faults) {
    my %chore = (lives_on => 1, gtid => 1, then => [@faults, qw(primary_dies primary_loses_power)]);
    return (
        drain => {
            %chore,
            gtid       => undef,
            size       => 3,
            strikes_in => 'drain|undrain',
            calls      => 45,
            play       => \&_drain,
            is_done    => \&_is_all_in_service
        },
        roll => {
            %chore,
            size     => 3,
            calls    => 230,
            settings => { stop_command => 'stop', start_command => 'start' },
            play     => sub ($run, @) { _insist($run, 'roll') },
            is_done  => \&_is_rolled
        },
        add => {
            %chore,
            size       => 4,
            strikes_in => 'add',
            calls      => 22,
            prepare    => \&_keep_out,
            play       => \&_add,
            is_done    => \&_has_members
        },
        remove =>
            { %chore, size => 4, strikes_in => 'remove', calls => 30, play => \&_remove, is_done => \&_has_members },
        semisync_setup => {
            %chore,
            gtid       => undef,
            semisync   => 0,
            size       => 3,
            strikes_in => 'semisync',
            calls      => 42,

            # A standby that has never seen the cluster idle cannot know who has stopped a receiver.
            then           => [grep { $_ ne 'standby_takes_over' } $chore{then}->@*],
            settings       => { semisync => 1 },
            starts_at_once => 1,
            prepare        => sub (@hosts) { $_->{forgets_acking} = 1 for @hosts },
            play           => sub (@) { },
            is_done        => \&_is_strict
        },
        degrade => {
            %chore,
            semisync   => 1,
            size       => 2,
            lasts      => 3,
            strikes_in => 'degrade',
            calls      => 7,
            then       => [qw(nothing manager_dies primary_dies primary_loses_power)],
            settings   => { semisync => 1, semisync_degrade => 1 },
            play       => sub ($, $, $replica) { $replica->stop },
            is_done    => \&_is_strict
        },
    );
}

sub _in_charge ($run) {
    return first { $_->{watcher}->state eq 'watching' } $run->living_managers;
}

sub _cluster ($run) { return (_in_charge($run) // return)->{watcher}->cluster }

# Calls $then once the order has been carried out, or is refused as needless.
sub _insist ($run, $action, $request = {}, $then = sub { }) {
    my $manager = _in_charge($run);
    my $asking  = $manager && !$run->world->is_suspended($manager) && $run->order($action, %$request);
    my $judge   = sub {
        return $run->world->after(0.1, __SUB__) if $asking && !$asking->is_ready && !$manager->{dead};
        my $error = $asking && $asking->is_ready ? $asking->failure // $asking->result->{error} // '' : 'no answer';
        $run->world->violate('no bug', "$error") if $error =~ / at \S+ line \d/;
        return $then->()                         if $error =~ /\A\z|is not drained|a member already/;
        $run->tell("$action: $error");
        $run->order('switch') if $error =~ /is the primary\. Move/;
        _move_up($run)        if $error =~ /no replica could replace/;
        return $run->world->after(RETRY_SECONDS, sub { _insist($run, $action, $request, $then) });
    };
    return $run->world->after(0.1, $judge);
}

sub _drain ($run, @hosts) {
    my %server = (server => $hosts[rand @hosts]{id});
    return _insist(
        $run,
        drain => \%server,
        sub {
            _insist($run, undrain => \%server, sub { $run->{is_undrained} = 1 });
        }
    );
}

sub _is_all_in_service ($run) {
    my $cluster = _cluster($run) // return 0;
    return $run->{is_undrained} && !any { $cluster->memory->drain_of($_->id) } $cluster->servers;
}

sub _is_rolled ($run) {
    my $cluster = _cluster($run) // return 0;
    return !$cluster->memory->data->{roll} && all { $_->{started_at} > 1 } $run->members;
}

sub _keep_out (@hosts) {
    @{ $hosts[-1] }{qw(is_stranger acknowledges)} = (1, 0);
    return $hosts[-1]{channel} = rand() < 0.5 ? undef : $hosts[-1]{channel};
}

# The file is edited first, so a manager that starts later has the server.
sub _add ($run, @hosts) {
    my $newcomer = $hosts[-1];
    delete $newcomer->{is_stranger};
    my $bring_in = sub {
        _reload_others($run);
        _insist($run, undrain => { server => $newcomer->{id} }, sub { _attach_by_hand($run, $newcomer) });
    };
    return _insist($run, add => { newcomer => $run->config_of($newcomer) }, $bring_in);
}

sub _attach_by_hand ($run, $host) { return $host->{channel} || _insist($run, rejoin => { server => $host->{id} }) }

# The file is edited last.
sub _remove ($run, $, @replicas) {
    my $leaver = $replicas[-1];
    my $edit   = sub { $leaver->{is_stranger} = $run->{is_removed} = 1; _reload_others($run) };
    return _insist($run, remove => { server => $leaver->{id} }, $edit);
}

# The other managers are given the new file.
sub _reload_others ($run) {
    for my $manager (grep { !_are_members($run, $_->{watcher}->cluster) } $run->living_managers) {
        $manager->{dead} = 1;
        $run->start_manager($manager->{home});
    }
    return;
}

sub _are_members ($run, $cluster) {
    return "@{[ map { $_->id } $cluster->servers ]}" eq "@{[ map { $_->{id} } $run->members ]}";
}

# A switch that another manager has overtaken may leave a replica under the old primary.
sub _move_up ($run) {
    my $chained = first { $_->{channel} && $_->{channel}{source}{channel} } $run->members;
    return $chained && $run->order(rejoin => server => $chained->{id});
}

sub _has_members ($run) {
    my $cluster = _cluster($run) // return 0;
    return 0 if $run->plot eq 'remove' && !$run->{is_removed};
    return 0 if any { $cluster->memory->drain_of($_->id) } $cluster->servers;
    return _are_members($run, $cluster);
}

sub _is_strict ($run) {
    return any { !$_->{read_only} && $_->{semisync} } $run->members;
}

1;
