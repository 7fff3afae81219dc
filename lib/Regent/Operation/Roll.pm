package Regent::Operation::Roll;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Restarts every server in turn, the primary last: drain, restart, undrain. It is no single operation, since the primary
# must be watched, and replaced if need be, all the while. Its journal is the memory's `roll`:
#   id, by, since, has_command (--run was given), done (ids), and current: { server, started_at, has_run }

use Regent::Decide::Roll 'plan_roll';
use Regent::Operation;
use Regent::Operation::Manager::Maintenance;
use Regent::Operation::Manager::Ticket;
use Regent::Operation::Part::Restart;
use Regent::Util::Async qw(failure_of now wall_time);
use Regent::Util::Error qw(error_text fail);

# `request`: command, by, force, kill_blockers, wait.
use Class::Tiny qw(manager request),
    {
    ticket      => sub { Regent::Operation::Manager::Ticket->new },
    record      => sub ($self) { Regent::Operation::new_record(roll => manual => 1) },
    maintenance =>
        sub ($self) { Regent::Operation::Manager::Maintenance->new(manager => $self->manager, ticket => $self->ticket) }
    ,
    };

sub kind          ($self) { return 'roll' }
sub can_be_undone ($self) { return 1 }
sub cluster       ($self) { return $self->manager->cluster }
sub memory        ($self) { return $self->cluster->memory }
sub progress      ($self) { return $self->memory->data->{roll} }

# A restart that has begun is left to finish.
sub cancel ($self, $why) {
    $self->{cancelled} = $why;
    return $self->ticket->cancel($why);
}

sub check_cancelled ($self) { return $self->{cancelled} && fail(cancelled => $self->{cancelled}) }

async sub plan ($self) {
    my $cluster = $self->cluster;
    await $cluster->start_nodes;
    my %has_commands = map { $_->{id} => $_->{stop_command} && $_->{start_command} } $cluster->config->servers->@*;
    return plan_roll(
        await($cluster->snapshot(patience => 3)), $self->request->%{'force'},
        has_command  => defined $self->request->{command},
        has_commands => \%has_commands,
        is_watched   => $self->manager->is_watched
    );
}

# Resolves to its record, which is in the history unless it was refused.
async sub run ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->{began}      = now;
    $record->{primary}  = $plan->{primary};
    $record->{refusals} = $plan->{refusals} if $plan->{refusals}->@*;
    return $self->_end(refused => join '; also, ', map { $_->{text} } $plan->{refusals}->@*) if $plan->{refusals}->@*;

    my %new = (id => $record->{id}, by => $self->request->{by}, since => wall_time, done => []);
    await $self->_note(($self->progress ? () : %new), has_command => defined $self->request->{command} ? 1 : 0);
    my $error = await failure_of($self->_restart_all($plan->{order}->@*));
    $record->{restarted} = $self->progress->{done};
    $self->memory->set(roll => undef) if !$error;
    $self->_end($error ? (failed => $self->_advice($error)) : 'done');
    await $self->cluster->store->put("history-$record->{id}", $record);
    await $self->memory->save;
    return $record;
}

async sub _restart_all ($self, @ids) {
    for my $id (@ids) {
        $self->check_cancelled;
        await $self->_confirm_primary;
        my $began = now;
        await $self->_restart($id);
        await $self->_note(done => [$self->progress->{done}->@*, $id], current => undef);
        my %times = (at => $began - $self->{began}, seconds => now - $began);
        push $self->record->{timeline}->@*, { step => 'restart', text => "$id is restarted, and in service", %times };
    }
    return;
}

async sub _confirm_primary ($self) {
    await $self->manager->when_idle if $self->manager->is_moving_primary;
    my $primary = $self->memory->data->{primary} // return;
    return $primary eq ($self->{known_primary} //= $primary)
        || fail(refused => "$primary has become the primary meanwhile");
}

async sub _restart ($self, $id) {
    my $restart = Regent::Operation::Part::Restart->new(
        cluster => $self->cluster,
        id      => $id,
        check   => sub { $self->check_cancelled }
    );
    my $current = $self->progress->{current};
    if (!$current || $current->{server} ne $id) {
        $current =
            { server => $id, started_at => await($restart->start_time) // fail(refused => "$id does not answer") };
        await $self->_note(current => $current);
    }
    if (!$current->{has_run}) {
        await $self->_must(
            drain  => server => $id,
            reason => 'a roll',
            $self->request->%{qw(by force kill_blockers wait)}
        );
        $self->cluster->log->info("restarting $id");
        await $restart->run($self->request->{command}, $current->{started_at});
        await $self->_note(current => { %$current, has_run => 1 });
    }
    await $restart->await_replication;
    return $self->memory->drain_of($id) && await $self->_must(undrain => server => $id);
}

async sub _must ($self, $action, %request) {
    await $self->manager->when_idle while $self->manager->is_moving_primary;
    $self->check_cancelled;
    my $record = await $self->maintenance->$action(%request);
    return $record->{error} && fail(refused => "the $record->{kind} $record->{id} did not succeed: $record->{error}");
}

sub _note ($self, %facts) {
    $self->memory->set(roll => { ($self->progress // {})->%*, %facts });
    return $self->memory->save;
}

sub _advice ($self, $error) {
    my $id = ($self->progress->{current} // {})->{server};
    return
          error_text($error)
        . ($id && $self->memory->drain_of($id) ? ". $id stays drained" : '')
        . q{. When that is mended, run 'regent roll' again, as before: it goes on from here};
}

sub _end ($self, $outcome, $error = undef) {
    my $record = $self->record;
    @$record{qw(outcome error seconds)} = ($outcome, $error, now - $self->{began});
    $record->{exit} = Regent::Operation::exit_code_of($outcome);
    return $record;
}

1;
