# Sourced by the sample hooks: reads the arguments that they use, and runs commands on the two hosts.
command='' ssh_options='-o BatchMode=yes' orig_is_new_slave=0
orig_host='' orig_ip='' orig_port=3306 orig_ssh_host='' orig_ssh_port=22
new_host='' new_ip='' new_port=3306 new_ssh_host='' new_ssh_port=22
for argument; do
    value=${argument#*=}
    case $argument in
        --command=*) command=$value ;;
        --ssh_user=*) orig_user=$value new_user=$value ;;
        --orig_master_ssh_user=*) orig_user=$value ;;
        --new_master_ssh_user=*) new_user=$value ;;
        --orig_master_host=*) orig_host=$value ;;
        --orig_master_ip=*) orig_ip=$value ;;
        --orig_master_port=*) orig_port=$value ;;
        --orig_master_is_new_slave) orig_is_new_slave=1 ;;
        --new_master_host=*) new_host=$value ;;
        --new_master_ip=*) new_ip=$value ;;
        --new_master_port=*) new_port=$value ;;
        --orig_master_ssh_host=*) orig_ssh_host=$value ;;
        --new_master_ssh_host=*) new_ssh_host=$value ;;
        --orig_master_ssh_port=*) orig_ssh_port=$value ;;
        --new_master_ssh_port=*) new_ssh_port=$value ;;
        --ssh_options=*) ssh_options=$value ;;
    esac
done

on_orig() { ssh $ssh_options -p "$orig_ssh_port" -l "$orig_user" "${orig_ssh_host:-$orig_host}" "PATH=\$PATH:/usr/sbin; $1"; }
on_new() { ssh $ssh_options -p "$new_ssh_port" -l "$new_user" "${new_ssh_host:-$new_host}" "PATH=\$PATH:/usr/sbin; $1"; }
