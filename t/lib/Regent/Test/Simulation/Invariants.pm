package Regent::Test::Simulation::Invariants;

use v5.26;
use warnings;
use experimental 'signatures';

# Lets a simulated history run to its end, and checks the promises. That there is one writer, the world checks as it goes.

use List::Util qw(all any first);
use Regent::Test::Simulation::Plots 'pick';

use Class::Tiny 'simulation';

use constant { SETTLE_SECONDS => 60, REPAIR_SECONDS => 20, FAILOVER_SECONDS => 10, LONGEST_DETOUR => 5 };

# What may happen on an ordinary day, before the status is asked for.
my @SPOILERS = (
    sub ($,    @) { },
    sub ($run, @) { $run->order('pause') },
    sub ($,    @replicas) { pick(@replicas)->stop },
    sub ($,    @replicas) { $_->stop                                                  for @replicas },
    sub ($,    @replicas) { $_->{channel} && $_->stop_threads(qw(receiving applying)) for pick(@replicas) },
    sub ($,    @replicas) { pick(@replicas)->{channel} = undef },
);

sub world ($self) { return $self->simulation->world }

sub check ($self) {
    my ($run, $world) = ($self->simulation, $self->world);
    $world->run_for(SETTLE_SECONDS, sub { $run->is_healed && $self->_is_settled });
    $world->run_for(REPAIR_SECONDS, sub { $self->_is_repaired });
    $self->_order_rewinds;
    $self->_await_chore if $run->traits->{is_done};
    return              if $world->violations->@*;

    my $primary = $self->_primary
        // return $world->violate('a primary in the end', 'no server, or more than one, can commit');
    $world->violate('a primary in the end',     "clients are not sent to $primary->{id}") if !$self->_is_published;
    $world->violate('full strength in the end', "$_->{id} could follow $primary->{id}, and does not")
        for $self->_idle_servers;
    $self->_check_data($primary);
    return $world->violations->@* || rand() > 0.3 || $self->_check_readiness($primary);
}

sub _await_chore ($self) {
    my ($run, $world) = ($self->simulation, $self->world);
    my $is_done = sub { $run->traits->{is_done}->($run) };
    $world->run_for(SETTLE_SECONDS, sub { $is_done->() && $self->_is_repaired });
    return
           $is_done->()
        || $self->_idle_servers
        || $world->violate('full strength in the end', 'the ' . $run->plot . ' was never finished');
}

sub _primary ($self) {
    my @writable = grep { !$_->{read_only} && $_->{state} eq 'up' } $self->world->hosts->@*;
    return @writable == 1 && (!$writable[0]{semisync} || $writable[0]->ackers) ? $writable[0] : undef;
}

sub _is_published ($self) { return ($self->world->address // '') eq ($self->_primary // return 0)->{id} }

sub _is_settled ($self) {
    my $run      = $self->simulation;
    my @managers = $run->living_managers;
    return 0
        if !$self->_primary || any { $_->{watcher}->manager->operation || $self->world->is_suspended($_) } @managers;
    return any { !$run->homes->{ $_->{home} }{journal} && $_->{watcher}->state eq 'watching' } @managers;
}

sub _is_repaired ($self) {
    return $self->_is_settled && $self->_is_published && !$self->_is_left_replicating && !$self->_idle_servers;
}

# Without GTIDs nothing shows that a replica which was merely made writable has become the primary.
sub _is_left_replicating ($self) {
    my $world = $self->world;
    return $self->_primary->source_in_reach && ($world->gtid || !$world->{chosen_by_hand});
}

sub _replicates_from ($self, $host, $primary) {
    my $source = $host->source_in_reach // return 0;
    return 0 if !$host->is_flowing($source) || !$host->{channel}{applying} || $host->{is_visited};
    local $host->{is_visited} = 1;
    return $source == $primary || $self->_replicates_from($source, $primary);
}

# Servers whose tables are whole, that have nothing but what a rewind is to take back, yet do not serve. Without GTIDs
# only the record of the promotion says where to attach one, so that is asked only where one manager made just one.
sub _idle_servers ($self) {
    my ($run, $world) = ($self->simulation, $self->world);
    my $primary    = $self->_primary // return;
    my $promotions = grep { $_->{position} && $_->{outcome} ne 'undone' } $run->records;
    return if $world->{is_beyond_repair} || $world->{chosen_by_hand};
    return if !$world->gtid && ($promotions > 1 || keys $run->homes->%* > 1 || $run->plot eq 'shorter_binlog');

    # What a rewound primary has fetched back looks like writes of its own, once the rejoin has been cut short.
    return if $run->plot eq 'shorter_binlog' && ($run->struck_in // '') eq 'rejoin attach';

    # A server that goes down between the two statements of a reset cannot be told from one that a person has reset.
    return
           if $run->second_fault eq 'returned_restarts'
        && ($run->struck_in // '') eq 'rejoin reset'
        && !($run->members)[0]->history;

    # A winner that restarts with its old channel fetches the old primary's last writes, to a place that nobody knows.
    return
           if !$world->gtid
        && $primary->{started_at} > 1
        && ($run->struck_in // '') =~ /\Afailover (?:promote|open|repoint)/;

    my @whole = grep { $_ != $primary && $_->{state} eq 'up' && $_->{flush_at_commit} } $run->members;
    my @idle  = grep { !$self->_replicates_from($_, $primary) || $self->_is_suspect($_) } @whole;
    return grep { !_has_extras($_, $primary) || $_->{may_be_rewound} || $self->_needs_no_word($_) } @idle;
}

sub _has_extras ($host, $primary) {
    my @received = map { $_->{id} } ($host->{channel} // { relay => [] })->{relay}->@*;
    return any { !$primary->{rows}{$_} } keys $host->{rows}->%*, @received;
}

sub _is_suspect ($self, $host) {
    my $manager = first { $_->{watcher}->state eq 'watching' } $self->simulation->living_managers;
    return $manager && $manager->{watcher}->cluster->memory->data->{rewinds}{ $host->{id} };
}

# A power cut under strict semi-sync. Of a write from before its first look, a manager cannot know that.
sub _needs_no_word ($self, $host) {
    my $run = $self->simulation;
    return 0 if $run->plot ne 'rewind' || $host != ($run->members)[0];
    return all { $self->_primary->{rows}{$_} } 1 .. $run->unwatched_writes;
}

# The operator runs the rewinds that the status names.
sub _order_rewinds ($self) {
    my ($run, $world) = ($self->simulation, $self->world);
    my $primary = $self->_primary // return;
    for my $host (grep { $_ != $primary && _has_extras($_, $primary) && !$self->_needs_no_word($_) } $run->members) {
        my $status = $self->_answer_to('status') // return;
        my $shown  = first { $_->{id} eq $host->{id} } $status->{servers}->@*;
        next if !any { /--rewind/ } $shown->{notes}->@*;
        $self->_rejoin($host->{id}, 1, LONGEST_DETOUR);
        $world->run_for(REPAIR_SECONDS, sub { $self->_is_repaired });
    }
    return;
}

# A refusal may name another rejoin, to run instead or first.
sub _rejoin ($self, $id, $rewind, $detours) {
    $self->world->host($id)->{may_be_rewound} = 1 if $rewind;
    my $record = $self->_answer_to(rejoin => server => $id, rewind => $rewind) // return;
    $self->world->violate('no bug', $record->{error}) if ($record->{error} // '') =~ / at \S+ line \d/;
    my ($next, $flag) = ($record->{error} // '') =~ /'regent rejoin (\S+?)( --rewind)?'/;
    return if !$next || !$detours;
    $self->_rejoin($next, $flag ? 1 : 0, $detours - 1);
    return $next ne $id && $self->_rejoin($id, $rewind, $detours - 1);
}

sub _answer_to ($self, @request) {
    my $asking = $self->simulation->order(@request) // return;
    $self->world->run_for(REPAIR_SECONDS, sub { $asking->is_ready });
    return $asking->is_done ? $asking->result : undef;
}

sub _check_data ($self, $primary) {
    my ($run, $world) = ($self->simulation, $self->world);
    $world->is_quiet(1);
    delete $_->{locked_until} for $run->members;
    my @replicas  = grep { $_ != $primary && $self->_replicates_from($_, $primary) } $run->members;
    my $rows_of   = sub ($host) { join ' ', sort keys $host->{rows}->%* };
    my $differing = sub {
        first { $rows_of->($_) ne $rows_of->($primary) } @replicas;
    };
    for (1 .. 500) { $differing->() ? $world->step : last }
    $world->violate('no divergence', "$_->{id} differs from the primary") for $differing->() // ();
    $world->violate('no divergence', "the primary $primary->{id} is left replicating") if $self->_is_left_replicating;
    $world->is_quiet(0);

    my @lost = grep { !$primary->{rows}{ $_->{id} } && !$world->{thrown_away}{ $_->{id} } } $world->acknowledged->@*;
    my @left_out = grep { !$primary->{rows}{$_} } keys(($world->{must_survive} // {})->%*);
    $world->violate('no acknowledged write lost', 'under semi-sync, ' . join ' ', map { $_->{gtid} } @lost)
        if any { $_->{is_promised} } @lost;
    $world->violate('no acknowledged write lost', @left_out . ' that survived were left out') if @left_out;

    my @verdicts = map { ($_->{verdict} // { name => 'unknown' })->{name} }
        grep { $_->{kind} eq 'failover' && $_->{position} } $run->records;
    my $is_all_on_record = !any { $_->{journal} } values $run->homes->%*;
    $world->violate('a true verdict', 'lossless, without ' . join ' ', map { $_->{gtid} } @lost)
        if @lost && $is_all_on_record && all { $_ eq 'lossless' } @verdicts;
    return;
}

# If the status is green, a crash now is failed over, and loses nothing.
sub _check_readiness ($self, $primary) {
    my ($run, $world) = ($self->simulation, $self->world);
    pick(@SPOILERS)->($run, grep { $_ != $primary } $run->members);
    $world->run_for(2.5);
    my $status = $self->_answer_to('status') // return;
    return if !$status->{ok};

    $run->tell('the status is green, and the primary crashes');
    $primary->stop;
    my %had = $primary->{rows}->%*;
    $world->run_for(FAILOVER_SECONDS, sub { $self->_primary });
    my $successor = $self->_primary // return $world->violate('green means ready', 'the crash was not failed over');
    my $lost      = grep { !$successor->{rows}{$_} } keys %had;
    return $lost && $world->violate('green means ready', "the crash lost $lost writes");
}

1;
