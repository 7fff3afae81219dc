package Regent::Test::Simulation::Plots;

use v5.26;
use warnings;
use experimental 'signatures';

# What happens in a simulated history: machines that fail, and the people and programs that work on a cluster.

use Exporter 'import';
use Regent::Test::Simulation::Chores;

our @EXPORT_OK = qw(operations pick plots second_faults steps_of);

sub pick (@choices) { return $choices[rand @choices] }

my @MANAGERS = qw(manager_dies manager_dies standby_takes_over manager_suspended standby_overtakes);
my @MACHINES = qw(replica_dies winner_dies replica_cut ssh_lost hooks_fail backup_on_replica);

sub second_faults () { return (@MANAGERS, @MACHINES, qw(primary_returns split)) }

# The steps in which a second fault can strike.
my %STEPS = (
    failover => [qw(lock freeze fence collect catch_up park confirm promote open repoint)],
    switch   => [qw(lock prepare withdraw block catch_up promote open retire repoint)],
    rejoin   => [qw(lock compare take_back reset attach check_rows)],
    drain    => [qw(lock mark)],
    undrain  => [qw(lock catch_up release)],
    add      => [qw(lock admit)],
    remove   => [qw(lock drain secure detach)],
    semisync => [qw(lock enlist require)],
    degrade  => [qw(lock lower)],
);

sub operations () { my @kinds = sort keys %STEPS; return @kinds }

sub steps_of ($kind) {
    return map { "$kind $_" } ($STEPS{$kind} // [])->@*;
}

# play     what happens, given the simulation, the primary and the replicas; `prepare` and `heal` come before and after
# then     the second faults that may follow; by default, any
# calls    among how many of the manager's actions the second fault falls; strikes_in: only of these kinds of operation
# lasts    further seconds until all is healed
# starts_at_once: it is the manager's start that sets it off
# lives_on the old primary may still be running, so a failover needs a fence
# semisync, gtid, size, settings: fixed, where the plot needs that
my %PLOT = (
    crash     => { weight   => 3, suits_mha => 1, play => sub ($,    $primary, @) { $primary->stop } },
    power_cut => { weight   => 2, suits_mha => 1, play => sub ($run, $primary, @) { _cut_power($run, $primary) } },
    freeze    => { lives_on => 1, play      => sub ($, $primary, @) { $primary->{state} = 'frozen' } },
    partition =>
        { weight => 2, lives_on => 1, play => sub ($run, $primary, @) { $run->world->cuts->{ $primary->{id} } = 1 } },
    restart => { play => sub ($run, $primary, @) { _restart($run, $primary, cleanly => pick(0, 1)) } },
    switch  => {
        weight    => 4,
        calls     => 80,
        suits_mha => 1,
        lives_on  => 1,
        then      => [@MANAGERS, @MACHINES, qw(primary_dies backup_on_primary)],
        play      => sub ($run, @) { $run->order('switch') }
    },
    rewind => {
        weight     => 2,
        semisync   => 1,
        lives_on   => 1,
        lasts      => 3,
        strikes_in => 'rejoin',
        calls      => 70,
        then       => [qw(nothing manager_dies manager_dies manager_suspended returned_restarts)],
        play       => \&_lose_power_with_tail
    },
    boots_writable => {
        then    => [qw(nothing ssh_lost backup_on_replica)],
        prepare => sub ($primary, @) { $primary->{boots_writable} = 1 },
        play    => sub ($run,     $primary, @) { rand() < 0.5 ? $primary->stop : _restart($run, $primary) },
    },
    shorter_binlog => { then => [qw(nothing manager_dies ssh_lost)], play => \&_restore },
    holes          => {
        then    => [qw(nothing manager_dies)],
        prepare => sub ($primary, @) { $primary->{flush_at_commit} = 0 },
        play    => \&_lose_rows
    },
    promotion_by_hand => { weight => 2, size => 3, lasts => 3, then => ['nothing'], play => \&_promote_by_hand },
    semisync_off      =>
        { semisync => 1, size => 3, lives_on => 1, lasts => 8, then => ['nothing'], play => \&_turn_semisync_off },
    brief_pause =>
        { semisync => 1, size => 3, lives_on => 1, lasts => 8, then => ['nothing'], play => \&_pause_briefly },
    binlog_reset   => { semisync => 0, lasts => 2, then => [qw(nothing manager_dies)], play => \&_reset_binlog },
    acker_restarts => {
        semisync => 1,
        size     => 3,
        lasts    => 3,
        then     => [qw(nothing manager_dies)],
        play     => \&_restart_acker,
        heal     => \&_start_replicas
    },
    stranger => {
        semisync => 1,
        size     => 4,
        then     => [qw(nothing manager_dies)],
        prepare  => \&_add_stranger,
        play     => \&_cut_off_with_stranger,
        heal     => \&_dismiss_stranger
    },
    second_tier => {
        semisync => 0,
        gtid     => 1,
        size     => 4,
        then     => [qw(nothing manager_dies)],
        prepare  => \&_add_tier,
        play     => \&_lose_two_tiers
    },
);

sub plots () { return (%PLOT, Regent::Test::Simulation::Chores::plots(@MANAGERS, @MACHINES)) }

sub _cut_power ($run, $host) {
    $host->stop;
    $host->{boot_id}++;
    return $run->world->cuts->{ $host->{id} } = 1;
}

sub _lose_power_with_tail ($run, $primary, @) {
    $run->world->cuts->{ $primary->{id} } = 1;
    $primary->serve until $primary->{waiting}->@* == 2;
    return _cut_power($run, $primary);
}

sub _restart ($run, $host, %how) {
    $host->stop(%how);
    return $run->world->after(rand 0.02, sub { $host->start });
}

# Again and again, since the manager may be dead just now.
sub _resume ($run) {
    $run->order('resume');
    my $is_paused = sub { $run->homes->{first}{state} =~ /"paused":\{/ };
    return $run->world->after(1, sub { $is_paused->() && _resume($run) });
}

# Runs $work while Regent is paused or stopped, for some seconds.
sub _keep_away ($run, $seconds, $work) {
    my $is_paused = rand() < 0.5;
    $is_paused ? $run->order('pause') : ($_->{dead} = 1) for $run->living_managers;
    $run->world->after(0.1, $work);
    return $run->world->after($seconds, sub { $is_paused ? _resume($run) : $run->start_manager('first') });
}

# What only the primary had is the DBA's own loss.
sub _restore ($run, $primary, @replicas) {
    my $restore = sub {
        $primary->stop;
        my $kept = int rand $primary->{binlog}->@*;
        for my $write ($primary->{binlog}->@[$kept .. $primary->{binlog}->$#*]) {
            $run->world->{thrown_away}{ $write->{id} } = 1 if !$run->semisync;
        }
        $primary->cut_back_to($kept);
        $primary->{boot_id}++;
        $primary->start;
    };
    return _keep_away($run, 1, $restore);
}

sub _lose_rows ($run, $primary, @) {
    $primary->stop;
    delete $primary->{rows}{ $_->{id} } for grep { defined } (reverse $primary->{binlog}->@*)[0, 1];
    return $run->world->after(rand() < 0.5 ? 0 : 1, sub { $primary->start });
}

my @RECIPES = (
    sub ($host) { $host->{channel} = undef },
    sub ($host) { $host->stop_threads(qw(receiving applying)) },
    sub ($host) { $host->stop_threads('receiving') },
    sub ($host) { },
);

# What the chosen replica lacks is the DBA's own loss.
sub _promote_by_hand ($run, $primary, @replicas) {
    my ($world, $chosen, $recipe) = ($run->world, pick(@replicas), pick(@RECIPES));
    my $promote = sub {
        $primary->stop;
        $world->step while $chosen->{channel}{executed} < $chosen->{channel}{received};
        $world->{thrown_away}{ $_->{id} } = 1 for grep { !$chosen->{rows}{ $_->{id} } } $world->acknowledged->@*;
        $recipe->($chosen);
        $chosen->open_for_writes;
        $world->address($world->{chosen_by_hand} = $chosen->{id});
    };
    return _keep_away($run, 1 + rand, $promote);
}

sub _turn_semisync_off ($run, $primary, @replicas) {
    my $world  = $run->world;
    my $loosen = sub {
        if (rand() < 0.5) {
            $primary->stop(cleanly => 1);
            $primary->start;
            $primary->open_for_writes;
        }
        $primary->{semisync} = 0;
        $world->after(rand 3, sub { $world->cuts->{ $primary->{id} } = 1 });
    };
    return _keep_away($run, 4, $loosen);
}

# The pause is over before the monitor has missed the primary, or falls between two of its looks at it.
# It begins before the failover does.
sub _pause_briefly ($run, $primary, @) {
    my $world = $run->world;
    my ($is_cut_first, $runs_out, $seconds) = (pick(0, 1), pick(0, 1), 0.02 + rand 0.2);
    my $loosen = sub {
        $primary->{semisync} = 0;
        $world->cuts->{ $primary->{id} } = 1;
    };
    my $pause = sub {
        $run->order(pause => $runs_out ? (seconds => $seconds) : ());
        $world->after($seconds / 2, $loosen);
        $world->after($seconds,     sub { _resume($run) }) if !$runs_out;
    };
    $world->cuts->{ $primary->{id} } = 1 if $is_cut_first;
    return $world->after(rand($run->host_timeout ? 0.2 : 0.7), $pause);
}

sub _reset_binlog ($run, $primary, @replicas) {
    my $world = $run->world;
    $world->step until $primary->{binlog}->@* > 2 && 0 == grep { !$_->{channel}{relay}->@* } @replicas;
    $_->stop_threads('receiving') for @replicas;
    $primary->reset_binlog;
    $world->step for 1 .. rand 100;
    $world->{is_beyond_repair} = 1;
    return $world->after(rand 1.5, sub { $primary->stop });
}

# The only acker has a relay log that it has not applied.
sub _restart_acker ($run, $primary, $idle, $acker) {
    my $world = $run->world;
    $idle->stop_threads('receiving');
    $acker->stop_threads('applying');
    $world->step for 1 .. 20;
    $acker->stop;
    $acker->{skips_start} = rand() < 0.7;
    $world->cuts->{"$acker->{id} $primary->{id}"} = 1;
    $acker->start;
    return $world->after(rand 2.5, sub { _cut_power($run, $primary) });
}

sub _start_replicas ($run, @hosts) {
    my $is_busy = $run->homes->{first}{journal} || grep { $_->{watcher}->manager->operation } $run->living_managers;
    return $run->world->after(1, sub { _start_replicas($run, @hosts) }) if $is_busy;
    $_->start_threads(qw(receiving applying))
        for grep { $_->{channel} && $_->{read_only} && $_->{channel}{user} eq 'repl' } @hosts;
    return;
}

sub _add_stranger (@hosts) { return $hosts[-1]{is_stranger} = 1 }

sub _cut_off_with_stranger ($run, $primary, @replicas) {
    my $stranger = pop @replicas;
    $run->world->cuts->{"$primary->{id} $_"} = 1 for 'manager first', map { $_->{id} } @replicas;
    return;
}

sub _dismiss_stranger ($run, @hosts) {
    return $run->world->after(3, sub { $hosts[-1]->stop });
}

sub _add_tier ($primary, $, $middle, $leaf) {
    return $leaf->follow($middle, $leaf->{channel}->%{qw(by_gtid receiving applying)});
}

# What the second tier has applied survives, and must not be left out.
sub _lose_two_tiers ($run, $primary, $lagging, $middle, $leaf) {
    my $world = $run->world;
    $world->cuts->{"$lagging->{id} $primary->{id}"} = 1;
    $world->step for 1 .. 30;
    _cut_power($run, $_) for $primary, $middle;
    return $world->{must_survive} = { $leaf->{rows}->%* };
}

# Two managers, each of which reaches a part of the cluster.
sub split_managers ($run) {
    my ($primary, @replicas) = $run->members;
    my $cuts = $run->world->cuts;
    $cuts->{"manager first $replicas[-1]{id}"} = 1;
    $cuts->{"manager second $_->{id}"}         = 1 for @replicas[0 .. $#replicas - 1], $primary;
    $run->homes->{second}                      = { $run->homes->{first}->%{'state'} };
    return $run->start_manager('second');
}

sub _suspend ($world, $actor) {
    return @$actor{qw(paused_since paused_until)} = ($world->now, $world->now + 3 + rand 6);
}

my %FAULT = (
    manager_dies => sub ($run, $actor, $) {
        $actor->{dead} = 1;
        $run->world->after(rand 2, sub { $run->start_manager($actor->{home}) });
    },
    standby_takes_over => sub ($run, $actor, $) { $actor->{dead} = 1 },
    standby_overtakes  => sub ($run, $actor, $) { _suspend($run->world, $actor) },
    manager_suspended  => sub ($run, $actor, $) {
        _suspend($run->world, $actor);
        $run->world->after(1.1, sub { $run->start_manager('second') }) if rand() < 0.7;
    },
    replica_dies        => sub ($run, @) { pick(_replicas($run))->stop },
    winner_dies         => sub ($run, $, $record) { $run->world->host($record->{winner} // return)->stop },
    primary_loses_power => sub ($run, @) { _cut_power($run, ($run->members)[0]) },
    primary_dies        => sub ($run, @) { ($run->members)[0]->stop },
    replica_cut         => sub ($run, @) {
        $run->world->cuts->{ (pick(grep { $_->{read_only} } _replicas($run)) // return)->{id} } = 1;
    },
    ssh_lost          => sub ($run, @) { pick($run->members)->{ssh}            = 0 },
    hooks_fail        => sub ($run, @) { $run->world->{hooks_fail}             = 1 },
    backup_on_replica => sub ($run, @) { pick(_replicas($run))->{locked_until} = $run->world->now + 1 + rand 3 },
    backup_on_primary => sub ($run, @) { ($run->members)[0]{locked_until}      = $run->world->now + 1 + rand 3 },
    returned_restarts => sub ($run, @) { _restart($run, ($run->members)[0]) },
    primary_returns   => sub ($run, @) {
        my ($primary) = $run->members;
        delete $run->world->cuts->{ $primary->{id} };
        $primary->start;
    },
);

sub _replicas ($run) {
    my (undef, @replicas) = $run->members;
    return @replicas;
}

sub strike ($run, $actor, $record) { return ($FAULT{ $run->second_fault } // return)->($run, $actor, $record) }

1;
