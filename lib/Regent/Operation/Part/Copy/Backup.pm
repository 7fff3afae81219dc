package Regent::Operation::Part::Copy::Backup;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# MariaDB: mariadb-backup, streamed through the manager. The old data stays until the copy is ready.

use parent 'Regent::Operation::Part::Copy';

sub method ($self) { return 'mariadb-backup over SSH' }

# Where the donor's binlog stood at the moment that the copy shows: { position, gtids }.
sub place ($self) { return Future->done($self->{place}) }

async sub copy ($self, $donor, $target) {
    my ($from, $to) = map { $self->cluster->node($_) } $self->donor, $self->target;
    my $account = $from->config;
    my $staging = (await $to->call(stage_datadir => datadir => $target->{datadir}))->{directory};
    await $to->call(program_start => name => 'mbstream', pipe => 'in', command => [qw(mbstream -x -C), $staging]);
    await $from->call(
        program_start => name => 'mariadb-backup',
        pipe          => 'out',
        env           => { MYSQL_PWD => $account->{password} // '' },
        command       => [
            qw(mariadb-backup --backup --stream=mbstream), "--datadir=$donor->{datadir}",
            "--host=$account->{ip}",                       "--port=$account->{port}",
            '--protocol=tcp',                              "--user=$account->{user}",
            "--target-dir=$account->{remote_workdir}",     $account->{ssl_ca} ? "--ssl-ca=$account->{ssl_ca}" : ()
        ]
    );

    my ($bytes, $piece) = (0, {});
    until ($piece->{ended}) {
        $piece = await $from->call(program_read => name => 'mariadb-backup');
        await $to->call(program_write => name => 'mbstream', payload => $piece->{payload});
        $self->show_progress($bytes += length($piece->{payload} // ''));
    }
    await $self->await_program($self->donor,  'mariadb-backup');
    await $self->await_program($self->target, 'mbstream');
    await $self->run_on_target('preparing the copy', qw(mariadb-backup --prepare), "--target-dir=$staging");

    $self->{place} = await $to->call(place_of_copy => datadir => $target->{datadir}) if !$donor->{is_replica};

    await $self->run_service('stop_command');
    await $to->call(swap_datadir => $target->%{qw(datadir pid_file)}, number => $self->cluster->number);
    return await $self->run_service('start_command');
}

1;
