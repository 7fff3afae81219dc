package Regent::Operation::Add;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes a server a member, drained. One member more leaves any two majorities overlapping.
# The record starts with: server, and hold. `newcomer` is its config, which has passwords and is not stored.

use parent 'Regent::Operation';

use Regent::Decide::Membership 'why_not_add';
use Regent::Decide::Topology qw(find_primary is_up no_primary_text row_of);
use Regent::Operation::Rejoin;
use Regent::Operation::Reseed;
use Regent::Util::Async 'settle_all';
use Regent::Util::Error 'fail';

use Class::Tiny qw(newcomer reseeds);

sub kind          ($self) { return 'add' }
sub steps         ($self) { return qw(lock admit) }
sub moves_primary ($self) { return 0 }

async sub plan ($self) {
    my ($cluster, $id) = ($self->cluster, $self->record->{server});
    fail(refused => "$id is a member already. 'regent status' shows it") if $cluster->member($id);
    $self->{config} = $cluster->config->with_servers($cluster->config->servers->@*, $self->newcomer);
    my $trial    = $cluster->trial($self->{config});
    my $planning = $self->_plan_on($trial)->on_ready(sub (@) { $trial->shut_down });
    return await $self->bounded(60, $planning, 'the servers did not answer');
}

async sub _plan_on ($self, $trial) {
    my $id       = $self->record->{server};
    my $snapshot = await $trial->snapshot(patience => 3);
    my $why_not  = why_not_add($snapshot, $id);
    fail(refused => $why_not) if $why_not;
    fail(refused => "another manager has $id in its cluster. Remove it there first")
        if (await $trial->server($id)->rivals)->{holds};
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why))                                               if !$primary;
    fail(refused => "the primary $primary->{id} cannot be reached. See 'regent status'") if !is_up($primary);

    $self->record->{primary} = $primary->{id};
    $self->{row} = row_of($snapshot, $id);
    my $way_in = await $self->_way_in($trial);
    return {
        %$way_in,
        server  => $id,
        primary => $primary->{id},
        actions => [
            "add $id to the config, as [${\ $self->newcomer->{section}}]",
            $way_in->{actions}->@*,
            'put it into service once it has caught up'
        ]
    };
}

async sub _way_in ($self, $trial) {
    my ($id, $primary) = $self->record->@{qw(server primary)};
    return await Regent::Operation::Reseed->create($trial, server => $id)->plan if $self->reseeds;
    return { refusals => [], actions => [] }                                    if $self->{row}{channel};
    my $rejoin = Regent::Operation::Rejoin->create($trial, server => $id);
    await $rejoin->plan;
    my $refusal = (await $rejoin->judge)->{refusal} // return { refusals => [], actions => ["attach it to $primary"] };
    my $text = "$id cannot be attached as it is: $refusal. Make it a replica first, or replace its data with --reseed";
    return { refusals => [{ code => 'cannot_add', text => $text }], actions => [] };
}

async sub step_lock ($self) {
    $self->refuse_if((await $self->plan)->{refusals});
    return;
}

async sub step_admit ($self) {
    my ($id, $memory) = ($self->record->{server}, $self->memory);
    await $self->confirm_charge;
    $memory->forget_server($id);
    $memory->mark(drained => $id, { $self->record->{hold}->%*, was_read_only => $self->{row}{read_only} });
    await $memory->save;
    $self->enter('open');
    await $self->save;
    $self->cluster->change_members($self->{config});
    await settle_all($self->cluster->lock->log_in($self->server($id)), $self->cluster->node($id)->start);
    return "$id is a member";
}

sub undo ($self, $error) { return Future->done('failed') }

1;
