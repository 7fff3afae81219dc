package Regent::Operation::Manager;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Carries out requests on one cluster, one operation at a time. A command uses it directly when no monitor
# is running; a monitor's watcher uses it for its own decisions and for the requests that are handed to it.

use Regent::Operation::Add;
use Regent::Operation::Degrade;
use Regent::Operation::Drain;
use Regent::Operation::Failover;
use Regent::Operation::Manager::Abort;
use Regent::Operation::Manager::Maintenance;
use Regent::Operation::Manager::Ticket;
use Regent::Operation::Rejoin;
use Regent::Operation::Remove;
use Regent::Operation::Reopen;
use Regent::Operation::Repair;
use Regent::Operation::Report qw(report_lines report_subject);
use Regent::Operation::Reseed;
use Regent::Operation::Roll;
use Regent::Operation::SemiSync;
use Regent::Operation::Switch;
use Regent::Operation::Undrain;
use Regent::State::History;
use Regent::State::Journal;
use Regent::Util::Async qw(background failure_of poll settle_all);
use Regent::Util::Error qw(error_kind error_text fail);

# `generation` rises whenever an operation that moves the primary starts or ends, or the members change: what was read before is stale.
use Class::Tiny qw(cluster operation roll before_switch after_switch), { generation => 0, has_journal => 1 };

use constant CANCEL_SECONDS => 30;

my %CLASS = map { lc() => "Regent::Operation::$_" } Regent::State::Journal::OPERATIONS;

sub is_moving_primary ($self) { return $self->operation && $self->operation->moves_primary }

sub is_watched ($self) { return $self->before_switch && !$self->cluster->memory->is_paused }

sub when_idle ($self) { return $self->{running} ? $self->{running}->without_cancel : Future->done }

# Whoever holds the ticket can cancel the request. Each request_* passes it on to `perform`.
sub handle ($self, $request, $ticket = Regent::Operation::Manager::Ticket->new) {
    my $action = $self->can("request_$request->{action}")
        // return Future->fail(Regent::Util::Error->new(usage => "unknown request $request->{action}"));
    return Future->call(sub { $self->$action(%$request, ticket => $ticket) });
}

# A repair gives way to any other operation; a failover or switch to none.
async sub perform ($self, $operation, $ticket = undef) {
    $ticket->check if $ticket;
    while (my $current = $self->operation) {
        fail(refused => 'a ' . $current->kind . q{ is in progress. Wait for it, or run 'regent abort'})
            if $current->kind =~ /failover|switch/
            || !$operation->moves_primary && ($current->record->{manual} || !$operation->record->{manual});
        $current->cancel('a ' . $operation->kind . ' comes first');
        await $self->when_idle;
        $ticket->check if $ticket;
    }
    $ticket->operation($operation) if $ticket;
    $self->operation($operation);
    $self->{generation}++ if $self->is_moving_primary;
    $self->{running} = background($self->_run($operation));
    return await $self->when_idle;
}

# Resolves to the record of the operation that a dead manager left, once that is finished or undone.
async sub finish_journal ($self) {
    return if !$self->has_journal || $self->operation;
    my $record = await Regent::State::Journal::read_from($self->cluster->store);
    $self->has_journal(!!$record);
    return if !$record;

    # A shared store refuses a manager that has been replaced and does not know it yet. Its journal is out of date.
    my $error = await failure_of($self->cluster->store->put(journal => $record));
    return { %$record, outcome => 'interrupted', exit => 20, error => error_text($error) }
        if $error && error_kind($error) eq 'lock';
    return if $self->operation || !$self->has_journal;
    return await $self->perform($CLASS{ $record->{kind} }->new(cluster => $self->cluster, record => $record));
}

async sub unfinished ($self) {
    my $record = await Regent::State::Journal::read_from($self->cluster->store);
    return $self->operation
        // ($record && $CLASS{ $record->{kind} }->new(cluster => $self->cluster, record => $record));
}

sub cancel ($self, $why) {
    $_->cancel($why) for grep { defined } $self->roll, $self->operation;
    return;
}

sub create ($self, $kind, %record) { return $CLASS{$kind}->create($self->cluster, %record) }

async sub request_failover ($self, %request) {
    my ($cluster, $ticket) = ($self->cluster, delete $request{ticket});
    await Future->needs_all($cluster->start_nodes, $self->_settle_first(%request));
    $ticket->check if $ticket;
    my $operation = await Regent::Operation::Failover->for_operator($cluster, %request);
    return $request{dry_run} ? { plan => $operation->first_plan } : await $self->perform($operation, $ticket);
}

async sub request_switch ($self, %request) {
    await $self->_settle_first(%request);
    $request{to} &&= $self->cluster->config->find_server($request{to})->{id};
    my $operation = $self->create(
        switch => manual => 1,
        %request{qw(primary to kill_blockers wait detach_old skip_lock blocker_age)}
    );
    return { plan => await $operation->plan } if $request{dry_run};
    my $record = await $self->perform($operation, $request{ticket});
    return $record->{winner_lost} && !$self->is_watched ? await $self->_replace_lost_winner($record) : $record;
}

# With no monitor to do it, a switch does not end on a primary that is dead or closed.
async sub _replace_lost_winner ($self, $switch) {
    my ($cluster, $id) = ($self->cluster, $switch->{winner});
    await $cluster->start_nodes;
    my $is_back = (await $cluster->server($id)->probe(1))->{answer} eq 'alive';
    my $sequel  = eval {
        await $self->perform(
              $is_back
            ? $self->create(reopen => manual => 1, primary => $id)
            : await Regent::Operation::Failover->for_operator($cluster, primary => $id)
        );
    } // { error => error_text($@) };
    my $news =
        $sequel->{error}
        ? "there is no primary: $sequel->{error}"
        : ($sequel->{winner} // $id) . " is the primary now; see 'regent history $sequel->{id}'";
    return {
        %$switch,
        notes => [$switch->{notes}->@*, $news],
        $sequel->{error} ? () : (outcome => 'attention', exit => 10)
    };
}

async sub request_rejoin ($self, %request) {
    await $self->_settle_first(%request);
    my $operation = $self->create(rejoin => manual => 1, %request{qw(server rewind upto)});
    return $request{dry_run}
        ? { plan => await $operation->first_plan }
        : await $self->perform($operation, $request{ticket});
}

sub request_reseed ($self, %request) { return $self->_plan_or_perform(reseed => %request{qw(server dry_run ticket)}) }
sub request_repair ($self, %request) { return $self->_plan_or_perform(repair => %request{qw(errant dry_run ticket)}) }

async sub _plan_or_perform ($self, $kind, %request) {
    my $ticket = delete $request{ticket};
    await $self->_settle_first(%request);
    my $operation = $self->create($kind => manual => 1, %request);
    return $request{dry_run} ? { plan => await $operation->plan } : await $self->perform($operation, $ticket);
}

sub request_reopen ($self, %request) {
    return $self->_plan_or_perform(reopen => on_word => 1, %request{qw(primary dry_run ticket)});
}

sub request_drain   ($self, %request) { return $self->_maintain(drain   => %request) }
sub request_undrain ($self, %request) { return $self->_maintain(undrain => %request) }
sub request_add     ($self, %request) { return $self->_maintain(add     => %request) }

async sub _maintain ($self, $action, %request) {
    $self->_refuse_beside_roll if !$request{force};
    fail(refused => "the monitor does not know $request{server} yet. Send it SIGHUP")
        if $request{server} && !$self->cluster->member($request{server});
    await $self->_settle_first(%request);
    return await Regent::Operation::Manager::Maintenance->new(manager => $self, %request{'ticket'})->$action(%request);
}

# A monitor may have let the server go already, for a command that did not live to edit the file.
async sub request_remove ($self, %request) {
    $self->_refuse_beside_roll;
    await $self->_settle_first(%request);
    return { is_gone => 1 } if !$self->cluster->member($request{server});
    my $hold = Regent::Operation::Manager::Maintenance::hold_of(%request, reason => 'it is being removed');
    return await $self->_plan_or_perform(remove => %request{qw(server force dry_run ticket)}, hold => $hold);
}

async sub request_roll ($self, %request) {
    $self->_refuse_beside_roll;
    await $self->_settle_first(%request);
    my $roll = Regent::Operation::Roll->new(manager => $self, request => \%request);
    return { plan => await $roll->plan } if $request{dry_run};
    $self->_refuse_beside_roll;
    $request{ticket}->check;
    $request{ticket}->operation($self->roll($roll));
    return await $roll->run->on_ready(sub (@) { $self->roll(undef) });
}

async sub request_cancel_roll ($self, %request) {
    my $progress = $self->cluster->memory->data->{roll};
    return { roll => $progress }                     if $request{dry_run};
    $self->roll->cancel('cancelled by the operator') if $self->roll;
    await poll(CANCEL_SECONDS, sub { Future->done(!$self->roll) })
        or fail(refused => 'the roll has not stopped yet. Run this again');
    await $self->_store($request{ticket}, roll => undef);
    return { roll => $progress };
}

sub _refuse_beside_roll ($self) {
    return $self->roll && fail(refused => q{a roll is in progress. Wait for it, or run 'regent roll --cancel'});
}

async sub request_abort ($self, %request) {
    my $abort = Regent::Operation::Manager::Abort->new(manager => $self);
    return { plan => await $abort->plan } if $request{dry_run};
    $request{ticket}->commit;
    return await $abort->carry_out($request{operation});
}

async sub request_pause ($self, %request) {
    my $paused = Regent::Operation::Manager::Maintenance::hold_of(%request);
    return { paused => $paused } if $request{dry_run};

    # A manager that starts after the pause must not inherit what was seen before it.
    my $storing = $self->_store($request{ticket}, paused => $paused, alarm => undef);
    $self->cluster->watch->note_pause;
    await $storing;
    return { paused => $paused };
}

async sub request_resume ($self, %request) {
    $self->cluster->watch->note_pause;
    await $self->_store(
        $request{ticket},
        paused        => undef,
        last_failover => undef,
        loss          => undef,
        $request{without_semisync} ? (strict => undef) : ()
    ) if !$request{dry_run};
    return { paused => undef };
}

async sub request_schedule ($self, %request) {
    my $previous = $self->cluster->memory->data->{schedule};
    await $self->_store($request{ticket}, schedule => $request{schedule}) if !$request{dry_run};
    return { schedule => $request{schedule}, previous => $previous };
}

sub _store ($self, $ticket, %values) {
    $ticket->commit if $ticket;
    $self->cluster->memory->set(%values);
    return $self->cluster->memory->save;
}

async sub _settle_first ($self, %request) {
    return if $request{dry_run};
    fail(refused => q{another manager is in charge of this cluster. Run the command on its host})
        if !$self->cluster->lock->is_wanted;
    my $record = (await $self->finish_journal) // return;
    fail(
        failed => "the unfinished $record->{kind} $record->{id} needs an operator: $record->{error}"
            . (
            $record->{outcome} eq 'interrupted' ? q{. Bring the servers back, or give it up with 'regent abort'} : ''
            )
    ) if $record->{exit} == 20;
    fail(refused => "the unfinished $record->{kind} $record->{id} has now been finished; look at 'regent status' first")
        if $record->{opened};
    return;
}

async sub _run ($self, $operation) {
    await $self->_keep_in_order($operation->record) if !$operation->record->{step};
    await $self->before_switch->()                  if $self->before_switch && $operation->kind eq 'switch';
    my $record = await($operation->record->{step} ? $operation->resume : $operation->run);
    $operation->traffic->release if $record->{held};
    $self->has_journal($record->{outcome} eq 'interrupted');
    $self->{generation}++ if $self->is_moving_primary || $record->{kind} =~ /\A(?:add|remove)\z/;
    $self->operation(undef);
    $self->after_switch->($record) if $self->after_switch && $record->{kind} eq 'switch';
    $self->{reporting} = background($self->_report($record))
        if $record->{kind} =~ /failover|switch/ && $record->{replicas};
    await $self->_alert_failover($record) if $record->{kind} eq 'failover' && $record->{opened};
    return $record;
}

async sub _keep_in_order ($self, $record) {
    my $history = Regent::State::History->new(store => $self->cluster->store);
    return $record->{id} = await $history->id_not_before($record->{id});
}

# A command waits for this before it exits.
sub when_reported ($self) {
    my $cluster = $self->cluster;
    return settle_all(
        $self->{reporting} // (),
        $cluster->alerts->when_sent,
        map { $_->when_idle } $cluster->routes->proxies
    );
}

# It is stored at once, since a command may exit before a monitor has seen the cluster whole again.
sub _alert_failover ($self, $record) {
    my $verdict = ($record->{verdict} // {})->{name} // 'unknown';
    $self->cluster->alert(
        "failover $record->{id}" => "$record->{primary} was replaced by $record->{winner}"
            . ($record->{manual} ? ' on an order' : '')
            . "; verdict: $verdict. See 'regent history $record->{id}'",
        $verdict eq 'lossless' && !$record->{exit} ? 'warning' : 'error'
    );
    return failure_of($self->cluster->memory->save);
}

sub _report ($self, $record) {
    my $cluster = $self->cluster;
    my $report  = $cluster->policy->{report}
        // sub ($, $) { (report_subject($cluster->name, $record), join "\n", report_lines($record), '') };
    my ($subject, $body) = $report->($cluster, $record);
    $cluster->log->report("$subject\n$body" =~ s/\n\z//r);
    return $record->{kind} eq 'failover' ? $cluster->routes->report($record, $subject, $body) : Future->done;
}

1;
