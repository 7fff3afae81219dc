package Regent::Server::Accounts;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a server knows of Regent's account, the replication account, and those that read_only does not stop.

use parent 'Regent::Server::Session';

use Regent::Server::Privileges 'missing_from';
use Regent::Util::Async 'now';

use constant GRANT_SECONDS => 5;

# Those that Regent's account should have here, and has not; see Regent::Server::Privileges. That none is
# missing is believed for $age.
async sub missing_privileges ($self, $age = GRANT_SECONDS) {
    my $known = $self->{grants};
    $age = GRANT_SECONDS if $known && $known->{missing}->@*;
    return $known->{missing} if $known && $known->{session} == $self->control_id && now < $known->{at} + $age;
    my @grants  = map { values %$_ } (await $self->rows('SHOW GRANTS'))->@*;
    my @missing = missing_from($self->dialect, @grants);
    my $account = @missing && await $self->own_account;
    $_->{account}   = $account for @missing;
    $self->{grants} = { session => $self->control_id, at => now, missing => \@missing };
    return \@missing;
}

# The account, as GRANT wants it.
async sub own_account ($self) {
    my ($user, $host) = (await $self->rows('SELECT CURRENT_USER() AS name'))->[0]{name} =~ /\A(.*)\@(.*)\z/s;
    return join '@', map { $self->dialect->quote_name($_) } $user, $host;
}

async sub privileged_accounts ($self) {
    return [] if !$self->dialect->can('privileged_accounts_sql');
    my $rows = await $self->rows($self->dialect->privileged_accounts_sql);
    return [sort map { $_->{account} } @$rows];
}

# Fails if Regent may not read the accounts.
async sub may_replicate ($self, $user) {
    return scalar(
        (await $self->rows(
            q{SELECT 1 FROM mysql.user WHERE user = ? AND Repl_slave_priv = 'Y' /*!50706 AND account_locked = 'N' */},
            $user
        ))->@*
    );
}

async sub stored_password ($self, $channel, $node) {
    if ($self->dialect->can('stored_password_sql')) {
        my $rows = await $self->rows($self->dialect->stored_password_sql($channel));
        return $rows->[0]{password};
    }
    await $node->start;
    my $stored = await $node->call(
        stored_password => path => $self->dialect->password_file($self->{settings}{datadir}, $channel));
    return $stored->{password};
}

1;
