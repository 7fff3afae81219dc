package Regent::Operation::Drain;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;
use Regent::Config::Time 'time_text';

# Takes a replica out of service. It goes on replicating, but is not elected, repaired, alerted on or given reads.
# The record starts with: server, hold, and force.

use parent 'Regent::Operation';

use Regent::Decide::Absence 'plan_drain';
use Regent::Decide::Topology qw(find_primary known no_primary_text row_of);
use Regent::Operation::Part::Owed 'owe_semisync';
use Regent::Util::Error 'fail';

sub kind          ($self) { return 'drain' }
sub steps         ($self) { return qw(lock mark proxies) }
sub moves_primary ($self) { return 0 }

async sub plan ($self) {
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    $self->record->{primary} = $primary->{id};
    my $plan  = plan_drain($snapshot, $primary, $self->record->%{qw(server to force)});
    my $until = ($self->record->{hold} // {})->{until};
    push $plan->{actions}->@*, 'end the drain at ' . time_text($until) if $until;
    return $plan;
}

async sub step_lock ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->refuse_if($plan->{refusals});
    fail(refused => "$record->{server} has become the primary. Run 'regent drain $record->{server}' again")
        if $plan->{winner};
    $self->{lacking} = $plan->{lacking};

    # No monitor has seen the primary change.
    $self->cluster->learning->begin_reign($record->{primary})
        if ($self->memory->data->{primary} // '') eq $record->{server};
    @$record{qw(warnings was_drained)} = ($plan->{warnings}, $self->memory->drain_of($record->{server}));
    await $self->save;
    return;
}

# How it was is kept for the undrain, since a restart undoes what was only set at run time.
async sub step_mark ($self) {
    my ($record, $memory) = ($self->record, $self->memory);
    my ($id, $seen) = ($record->{server}, known(row_of($self->{snapshot}, $record->{server})));
    my %before = (was_read_only => $seen->{read_only}, was_acker => ($seen->{semisync} // {})->{acknowledges});
    %before = $record->{was_drained}->%{ keys %before } if $record->{was_drained};
    $memory->mark(drained => $id, { $record->{hold}->%*, %before });

    my $semisync = row_of($self->{snapshot}, $record->{primary})->{semisync};
    my $lowered  = $self->{lacking} && owe_semisync($self->cluster, $record->{primary}, $semisync, $self->{lacking});
    await $memory->save;
    await $self->confirm_charge;
    await $self->server($record->{primary})->set_semisync($lowered) if $lowered;
    return "$id is drained";
}

sub step_proxies ($self) { return $self->traffic->take_reads_off($self->record->{server}) }

sub undo ($self, $error) {
    $self->memory->mark(drained => $self->record->@{qw(server was_drained)});
    return Future->done('undone');
}

1;
