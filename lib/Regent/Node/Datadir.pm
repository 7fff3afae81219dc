package Regent::Node::Datadir;

use v5.26;
use warnings;
use experimental 'signatures';

# Replaces a stopped server's data with a copy that was prepared beside it.

use File::Path 'remove_tree';
use Regent::Node::Process;
use Regent::Node::System 'slurp';
use Regent::Util::Error 'fail';

use constant STAGING => '.regent-copy';

my $NOT_DATA = qr/\A(?:\.\.?|lost\+found|\Q${\ STAGING}\E|.*\.(?:cnf|pem|key|err|log))\z/;

sub stage (%args) {
    my $staging = "$args{datadir}/" . STAGING;
    remove_tree($staging, { error => \my $errors });
    mkdir $staging, oct 700 or fail(refused => "cannot create $staging: $!");
    return { directory => $staging };
}

# mariadb-backup notes where the donor's binlog stood, in a file whose name depends on its release.
sub place_of_copy (%args) {
    my $staging = "$args{datadir}/" . STAGING;
    my ($name) = grep { /_binlog_info\z/ } _entries_of($staging);
    my ($file, $pos, $gtids) = $name ? split ' ', slurp("$staging/$name") // '' : ();
    fail(unreadable => 'the copy does not say where the binlog stood') if !$pos;
    return { position => { file => $file =~ s{.*/}{}r, pos => 0 + $pos }, gtids => $gtids // '' };
}

sub swap (%args) {
    my ($datadir, $staging) = ($args{datadir}, "$args{datadir}/" . STAGING);
    fail(refused => "$staging holds no prepared copy") if !-e "$staging/ibdata1";
    fail(refused => "a server may still be running in $datadir")
        if Regent::Node::Process::inspect(binlog_directory => $datadir)->{state} ne 'gone'
        || eval { Regent::Node::Process::identify(%args) };

    remove_tree(map({ "$datadir/$_" } _data_in($datadir)), { error => \my $errors });
    fail(refused => "cannot empty $datadir: " . join ' ', map { %$_ } @$errors) if @$errors;
    _hand_over($staging, (stat $datadir)[4, 5]);
    rename "$staging/$_", "$datadir/$_" or fail(refused => "cannot move $_ into $datadir: $!") for _data_in($staging);
    remove_tree($staging);
    return {};
}

sub _hand_over ($path, $owner, $group) {
    return if -l $path;
    chown $owner, $group, $path;
    return if !-d $path;
    _hand_over("$path/$_", $owner, $group) for grep { !/\A\.\.?\z/ } _entries_of($path);
    return;
}

sub _data_in ($directory) {
    return grep { !/$NOT_DATA/ } _entries_of($directory);
}

sub _entries_of ($directory) {
    opendir my $listing, $directory or fail(unreadable => "cannot list $directory: $!");
    return readdir $listing;
}

1;
