package Regent::Service::Desk;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Answers what commands and the web ask of a watcher.

use Regent::Decide::Status qw(roles_during roles_in status_of);
use Regent::Decide::Summary 'with_summary';
use Regent::Decide::Topology qw(find_primary is_up);
use Regent::Operation::Manager::Ticket;
use Regent::Service::Proxies qw(look_at_proxies proxy_states with_proxies);
use Regent::Service::Storage qw(journal_blockers storage_blockers storage_warnings);
use Regent::Util::Async      qw(background value_within);
use Regent::Util::Error 'fail';
use Regent::Util::Json 'boolean';

use Class::Tiny 'watcher';

use constant TRIAL_SECONDS => 2;

async sub handle ($self, $request, $ticket = Regent::Operation::Manager::Ticket->new) {
    my $watcher = $self->watcher;
    return await $self->status(%$request) if $request->{action} eq 'status';
    return await $self->roles             if $request->{action} eq 'roles';
    fail(refused => 'this monitor is standing by; ask the one in charge'
            . ($watcher->election ? ', ' . ($watcher->election->leader // 'once there is one') : ''))
        if $self->_is_standby && !$request->{dry_run} && !$self->_aborts_own_journal($request);
    fail(refused => 'the monitor is stopping') if $watcher->stopping;
    fail(refused => join '; also, ', map { $_->{text} } await storage_blockers($watcher->cluster->store))
        if $watcher->state eq 'damaged';

    # A request that is withdrawn is answered at once; what it was waiting for is not its own, and goes on.
    my $work   = background($watcher->manager->handle($request, $ticket));
    my $result = await Future->wait_any($work->without_cancel, $ticket->withdrawal->without_cancel);
    return $result if $request->{dry_run};
    await $watcher->upkeep->guard->disarm
        if $request->{action} =~ /\A(?:pause|abort)\z/ && $watcher->cluster->memory->is_paused;
    $watcher->note_outcome($result);
    return $result;
}

# The watcher's state follows the election only at its next round.
sub _is_standby ($self) {
    my $watcher = $self->watcher;
    return $watcher->state eq 'standby' || $watcher->election && !$watcher->election->is_leader;
}

# With etcd, the journal is the elected manager's.
sub _aborts_own_journal ($self, $request) { return $request->{action} eq 'abort' && !$self->watcher->election }

sub _is_stuck ($self) {
    my $watcher = $self->watcher;
    return $watcher->manager->has_journal && !$watcher->manager->operation && !$watcher->election;
}

# With `recent`, the last round's snapshot serves, so that dashboards put no load on the servers.
async sub status ($self, %request) {
    my $watcher = $self->watcher;
    my $snapshot =
          $request{recent}
        ? $watcher->upkeep->recent_snapshot // await $watcher->upkeep->fresh_snapshot
        : await $watcher->cluster->snapshot;
    await $self->_rehearse($snapshot) if !$request{recent};
    my $is_still = !$request{recent} && !$watcher->manager->is_moving_primary;
    my @proxies  = $is_still ? await look_at_proxies($watcher->cluster, $snapshot) : proxy_states($watcher->cluster);
    my $status   = with_proxies(status_of($snapshot), @proxies);
    my ($store, $log) = ($watcher->cluster->store, $watcher->cluster->log);
    unshift $status->{blockers}->@*, await storage_blockers($store);
    unshift $status->{blockers}->@*, await journal_blockers($store) if $self->_is_stuck;
    my $alerts = $watcher->cluster->alerts;
    unshift $status->{blockers}->@*, map { { code => 'refused', text => $_ } } $alerts->text_of('refusal') // ();
    $status->{warnings} = [($status->{warnings} // [])->@*, storage_warnings($store), _about_log($log)];

    my $operation = $watcher->manager->operation;
    my $state     = $watcher->manager->is_moving_primary ? $operation->kind : $watcher->state;
    my $is_well =
           $state eq 'watching'
        && !$watcher->doubt
        && $status->{primary_healthy}
        && $status->{primary} eq ($watcher->primary // '');
    return with_summary({
        %$status,
        alerts  => [$alerts->firing],
        cluster => $watcher->cluster->name,
        ok      => boolean($is_well && !$status->{blockers}->@*),
        monitor => {
            state             => $state,
            pid               => $$,
            diagnosis         => $watcher->doubt,
            guard             => boolean($snapshot->{memory}{guard}),
            dropped_log_lines => $log->dropped,
            step              => $operation         && $operation->record->{step},
            operation         => $operation         && $operation->standing,
            leader            => $watcher->election && $watcher->election->leader,
            is_rolling        => boolean($watcher->manager->roll),
        },
    });
}

sub _rehearse ($self, $snapshot) {
    my ($primary) = find_primary($snapshot);
    return Future->done if !$primary || !is_up($primary) || $self->watcher->state ne 'watching';
    return value_within(TRIAL_SECONDS, $self->watcher->upkeep->drift->refresh($snapshot, $primary, TRIAL_SECONDS));
}

sub _about_log ($log) {
    my $text = $log->trouble
        // ($log->dropped ? $log->dropped . ' log lines were dropped while the log was not read' : undef);
    return $text ? { code => 'log', text => $text } : ();
}

async sub roles ($self) {
    my $watcher   = $self->watcher;
    my $operation = $watcher->manager->is_moving_primary && $watcher->manager->operation->record;
    my $config    = $watcher->cluster->config;
    return { servers => [roles_during($operation, $config->servers->@*)] } if $operation;
    return { servers => [roles_in($watcher->upkeep->recent_snapshot // await $watcher->upkeep->fresh_snapshot)] };
}

1;
