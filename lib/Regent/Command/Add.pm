package Regent::Command::Add;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use List::Util            qw(first max);
use Regent::Config::Edit  qw(add_section check_writable remove_section section_text);
use Regent::Config::Typed qw(parse_address parse_settings);
use Regent::Util::Error   qw(error_kind fail);

sub flags           ($self) { return qw(name=s set=s@ reseed yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

# The file comes first: a monitor that starts meanwhile then knows the server too.
sub run ($self, $address = undef) {
    my ($host, $port)   = parse_address($address // fail(usage => 'name the server: regent add HOST[:PORT]'));
    my ($config, $name) = ($self->config, $self->_section_name);
    my @settings = (hostname => $host, $port ? (port => $port) : (), parse_settings($self->option('set')));
    my $newcomer = $config->server_from(section_text($name, @settings))->get;
    my $listed   = first { "@$_{qw(ip port)}" eq "@$newcomer{qw(ip port)}" } $config->servers->@*;
    fail(usage => $config->file . " has a section [$name] already. Choose another --name")
        if !$listed && grep { $_->{section} eq $name } $config->servers->@*;
    check_writable($config->file) if !$listed;

    my %request =
        ($self->signature, action => 'add', newcomer => $listed // $newcomer, reseed => $self->option('reseed'));
    my $question = sub ($plan) { ($request{reseed} ? 'Destroy all data on, and add,' : 'Add') . " $plan->{server}?" };
    my $exit     = $self->review($self->request(%request, dry_run => 1)->{plan}, $question);
    return $exit if defined $exit;

    add_section($config->file, $name, @settings) if !$listed;
    my $record     = eval { $self->request(%request) };
    my $error      = $@;
    my $is_refused = $record ? $record->{exit} == 1 : error_kind($error) ne 'failed';
    remove_section($config->file, $name) if $is_refused && !$listed;
    return $self->print_record($record // die $error);
}

sub _section_name ($self) {
    my @numbers = map { $_->{section} =~ /(\d{1,9})/a } $self->config->servers->@*;
    my $name    = $self->option('name') // 'server' . (1 + max 0, @numbers);
    fail(usage => '--name takes a section name such as server4') if $name !~ /\Aserver[\w.-]{1,60}\z/a;
    return $name;
}

1;

__END__

=head1 NAME

regent add - make a server a member of the cluster

=head1 SYNOPSIS

  regent add HOST[:PORT] [--conf FILE] [--name SECTION] [--set NAME=VALUE ...] [--reseed] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Checks the server, appends its section to the config, and has a running monitor take it in without a break in its watch.
A read-only server that does not replicate yet is attached by GTID, if it has nothing that the primary lacks. It stays
drained until it has caught up. Give any other manager the new file, and SIGHUP, before the next change.

=head1 OPTIONS

=over

=item --name SECTION

The default is the next number, such as C<server4>.

=item --set NAME=VALUE

A line for its section, such as C<no_master=1>.

=item --reseed

Replace all its data with a copy, as C<regent rejoin --reseed> does.

=item --yes, --dry-run, --json

Do not ask; only show the plan; print the plan or the record as JSON.

=back

=head1 EXIT CODES

0 done, 1 refused with nothing changed, 2 bad usage or config, 10 it is a member but stays drained, 20 failed.

=cut
